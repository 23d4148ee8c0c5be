"""The values that the compiler's phases hand to each other: graphs, layouts and routes between layouts."""
