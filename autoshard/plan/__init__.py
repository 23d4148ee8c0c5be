"""A plan as plain data, and its file. `Plan` itself, with its methods, is in `report.plan`."""
