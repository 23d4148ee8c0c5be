import dataclasses
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autoshard
from autoshard import CostModel, Plan
from autoshard.cli import hugging_face, main
from autoshard.cli import recipe as recipes
from autoshard.cli.arguments import parse
from tests.report_cases import GPT2

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "solver")))}


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A plan whose config is gone, and which named remote code and a kernel from the hub."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("gpt2")
    remote = {"auto_map": {"AutoModelForCausalLM": "planted.Model"}, "_attn_implementation": "someone/kernel"}
    (folder / "config.json").write_text(json.dumps(GPT2 | remote))
    (folder / "planted.py").write_text("raise SystemExit('remote code ran')")
    outputs = ["--save", str(folder / "plan.json"), "--html", str(folder / "plan.html")]
    assert main(["plan", str(folder), "--mesh", "2", "--hardware", "cpu", "--batch", "2", "--seq", "8", *outputs]) == 0
    (folder / "config.json").unlink()
    return folder / "plan.json"


def test_show_prints_the_report_or_json(run, saved):
    plan = Plan.load(saved)
    assert run(f"show {saved} --perfetto trace.json") == (0, f"{plan}\n", "")
    figures = json.loads(run(f"show {saved} --json")[1])
    assert (figures["step_time"], figures["mesh_shape"]) == (plan.step_time, [2])
    assert figures["placements"].keys() == plan.placements.keys()
    assert "GPT2LMHeadModel" in saved.with_suffix(".html").read_text()
    assert "traceEvents" in Path("trace.json").read_text()
    assert "no difference" in run(f"diff {saved} {saved}")[1]


def test_explain_rebuilds_the_model_from_the_plan_alone(run, saved):
    status, out, _ = run(f"explain {saved} lm_head.weight")
    assert status == 0
    assert "Tied" in out and "chosen" in out and "not priced" not in out
    assert "not priced" in run(f"explain {saved} lm_head.weight --quick")[1]


def test_sweep_rebuilds_the_model_from_the_plan_alone(run, saved):
    status, out, _ = run(f"sweep {saved} memory_budget 1KiB 1e9")
    assert status == 0 and "1.00 KiB" in out and out.count("the smallest that can be met") == 1
    for recipe, remedy in (({}, "make_plan"), (Plan.load(saved).recipe | {"config": None}, "--model")):
        dataclasses.replace(Plan.load(saved), recipe=recipe).save("plan.json")
        status, _, error = run("sweep plan.json overlap 0.5")
        assert status == 1 and remedy in error


def test_price_reports_the_saved_plan_on_other_hardware(run, saved):
    status, out, _ = run(f"price {saved} --hardware a100 --json")
    priced, planned = json.loads(out), json.loads(run(f"show {saved} --json")[1])
    assert status == 0 and (priced["hardware"], priced["planned_for"]) == ("a100", "cpu")
    assert priced["placements"] == planned["placements"] and priced["step_time"] < planned["step_time"]


def applied(mesh, path):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.AutoConfig.for_model(**GPT2))
    tokens = torch.randint(96, (2, 8))
    model = autoshard.auto_parallelize(model, mesh, backend="eager", plan=Plan.load(path))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return model.plan.decisions, loss.item()


def test_a_plan_from_the_command_line_trains(ranks, saved):
    (decisions, loss), (_, other) = ranks.run(applied, (2,), saved)
    assert decisions == Plan.load(saved).decisions
    assert loss == other == pytest.approx(4.56, abs=0.3)


def test_a_factory_runs_only_when_the_user_names_it(run, monkeypatch):
    CostModel.preset("a100", name="mine").save("mine.toml")
    status, out, _ = run(
        "plan tests.report_cases:stack --devices 4 --node-size 2 --batch 4 --hardware mine.toml --save p.json"
    )
    assert status == 0
    assert "global batch of 16" in out and "\n2x2 " in out and "4 x mine" in out
    assert "chosen" in run("explain p.json layers.0.up --model tests.report_cases:stack")[1]
    monkeypatch.setattr("tests.report_cases.stack", lambda: pytest.fail("the factory was called"))
    assert "--model tests.report_cases:stack" in run("explain p.json layers.0.up")[1]


FACTORY = """
import torch
print("building")
def build():
    return torch.nn.Linear(4, 4), (torch.empty(2, 4),)
"""


@pytest.mark.parametrize("name", ["models/random.py", "v1.5.py", "~/at_home.py"])
def test_a_factory_comes_from_the_file_that_is_named(run, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("models").mkdir()
    Path(name).expanduser().write_text(FACTORY)
    status, out, error = run(f"plan {name}:build --mesh 2 --dtype bfloat16 --json --attention-mask")
    assert status == 0 and json.loads(out)["inputs"] == ["bfloat16[2, 4]"]
    assert "building" in error and "--attention-mask has no effect" in error
    assert hasattr(sys.modules["random"], "Random")


def test_json_has_no_infinity(run, saved):
    dataclasses.replace(Plan.load(saved), optimality_gap=math.inf).save("plan.json")
    assert json.loads(run("show plan.json --json")[1])["optimality_gap"] is None


def test_explain_reads_a_version_1_recipe(run, saved):
    recipe = {"source": "gone.json", "config": GPT2, "batch": 2, "seq": 8, "dtype": None, "attention_mask": False}
    recipe |= {"hardware": {"name": "cpu"}, "memory": None, "mixed_precision": None, "optimizer": "adamw"}
    dataclasses.replace(Plan.load(saved), recipe=recipe).save("plan.json")
    assert "chosen" in run("explain plan.json transformer.ln_f.bias")[1]


def test_the_example_config_is_llama_3_8b():
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model = hugging_face.build(hugging_face.read_config(str(ROOT / "examples" / "llama3-8b.json")), "", None)
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_030_261_248
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("plan gpt2.json", "--mesh"),
        ("plan gpt2.json --mesh 8x0", "'8x0' is not a mesh"),
        ("plan gpt2.json --mesh 2 --batch -1", "positive integer"),
        ("plan gpt2.json --mesh 2 --save absent/plan.json", "'absent' does not exist"),
        ("plan gpt2.json --mesh 2 --hardware h101", "h100"),
        ("plan gpt2.json --mesh 2 --hardware absent.toml", "absent.toml"),
        ("plan gpt2.json --mesh 2 --memory lots", "--memory"),
        ("plan gpt2.json --mesh 2 --seq 17", "16 positions"),
        ("plan gpt2.json --mesh 2 --batch-axes tp", "unknown axis"),
        ("plan absent.json --mesh 2", "No such file"),
        ("plan other.json --mesh 2", "model_type"),
        ("plan remote.json --mesh 2", "remote code"),
        ("plan uneven.json --mesh 2", "divisible"),
        ("plan no_such_module:build --mesh 2", "No module named"),
        ("plan absent/report_cases.py:stack --mesh 2", "No such file"),
        ("plan script.py:build --mesh 2", "exits"),
        ("plan tests.report_cases:Stack --mesh 2", "inputs of Stack are not known"),
        ("plan tests.report_cases:stack --mesh 2 --memory 1MiB", "smallest"),
        ("show gpt2.json", "is not a plan"),
        ("explain {saved} lm_haed", "Did you mean 'lm_head'"),
        ("calibrate", "torchrun"),
    ],
)
def test_bad_input_gets_one_line(run, saved, line, cause):
    remote = {"model_type": "novel", "auto_map": {"AutoConfig": "planted.Config"}}
    for name, config in {"gpt2": GPT2, "other": {}, "remote": remote, "uneven": GPT2 | {"n_head": 3}}.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    Path("script.py").write_text("raise SystemExit(0)")
    status, out, error = run(line.format(saved=saved))
    assert status != 0 and out == ""
    assert cause in error and error.count("\n") == 1


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "autoshard", "plan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=60, check=True)
    assert "--mesh" in done.stdout
    assert "autoshard.cli" in done.stderr and "torch" not in done.stderr.replace("autoshard._torch", "")


BLOCK = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = BLOCK | {"vocab_size": 64, "num_key_value_heads": 2}
HALVES = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2))}
LLAVA = {"text_config": TEXT, "vision_config": BLOCK | {"image_size": 8, "patch_size": 4}, "vision_feature_layer": -1}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
OTHER_KINDS = {  # a config, an input of the plan, and what is left out
    "llava": (LLAVA, "pixel_values=float32[1, 3, 8, 8]", ""),
    "qwen2_vl": (
        {"text_config": TEXT | ROPE, "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}},
        "input_ids=int64[1, 8]",
        "model.visual",
    ),
    "whisper": (HALVES | {"d_model": 16, "max_source_positions": 8}, "input_features=float32[1, 80, 16]", ""),
    "wav2vec2": (BLOCK | {"conv_dim": [8] * 7}, "input_values=float32[1, 160000]", "the loss"),
    "yolos": (BLOCK | {"image_size": [32, 48]}, "pixel_values=float32[1, 3, 32, 48]", "the loss"),
}


@pytest.mark.quick_cases(3)
@pytest.mark.filterwarnings("always::autoshard.AutoshardWarning")
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_the_inputs_of_other_kinds_of_model(run, kind):
    fields, given, left_out = OTHER_KINDS[kind]
    Path("config.json").write_text(json.dumps({"model_type": kind, **fields}))
    status, _, error = run("plan config.json --mesh 2 --seq 8 --save plan.json")
    assert status == 0, error
    assert given in Plan.load("plan.json").inputs
    assert ("leaves out" in error) == bool(left_out) and left_out in error


def test_a_plan_for_the_text_alone_is_traced_again_for_that(run):
    Path("config.json").write_text(json.dumps({"model_type": "llava", **LLAVA}))
    recipe = recipes.from_arguments(parse(["plan", "config.json", "--mesh", "2", "--seq", "8"]))
    model, _, kwargs = recipe.build()
    del kwargs["pixel_values"]
    plan = autoshard.make_plan(model, (2,), example_kwargs=kwargs)
    dataclasses.replace(plan, recipe=recipe._asdict()).save("plan.json")
    assert run("price plan.json --hardware a100")[0] == 0


LLAMA = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 8, "vocab_size": 512, "dtype": "bfloat16"}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora 8 --quantize nf4 --hardware rtx4090", "frozen weights nf4"),
        ("--memory 400MiB --optimizer 2 --mixed-precision bfloat16", "weights and gradients bfloat16"),
        ("--lora 8 --lora-targets q_proj --quantize int8 --no-join-batches --hardware l40s", "frozen weights int8"),
        ("--float8 --optimizer muon --hardware rtx-pro-6000", "products float8"),
    ],
)
def test_fine_tuning_flags(run, flags, words):
    Path("config.json").write_text(json.dumps(LLAMA))
    status, out, error = run(f"plan config.json --mesh 1 --seq 512 {flags} --save plan.json --json")
    assert status == 0, error
    figures, plan = json.loads(out), Plan.load("plan.json")
    assert 0 < figures["utilization"] < 1 and bool(figures["host_memory"]) == ("--memory" in flags)
    assert words in plan.precision and plan.host_memory == figures["host_memory"]


@pytest.mark.slow
def test_when_nothing_fits_the_flags_that_would_are_listed(run):
    Path("config.json").write_text(json.dumps(LLAMA))
    line = "plan config.json --mesh 1 --seq 512 --loss-only --memory 400MiB"
    status, _, error = run(f"{line} --no-offload")
    assert status == 1 and "would fit" in error and "--offload (" in error
    assert "--lora 16 --quantize nf4 (" in run(f"{line} --no-offload --memory 120MiB")[2]
    assert "q_proj" in run(f"{line} --lora 4 --lora-targets query")[2]
