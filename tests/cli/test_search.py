"""`planner search`."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

import planner
from planner.cli import main
from tests.report.steps import arguments, train

CODE = """
import sys
import jax, jax.numpy as jnp
from tests.report.steps import arguments, train

def setup():
    print("hello")
    return train, arguments(), {"donate_argnums": 0, "memory_limit": "1GiB"}

def flat():
    return train, *arguments()

def misspelt():
    return train, arguments(), {"memory": 1}

def broken():
    return {}["key"]

def untraceable():
    return (lambda a, b: b @ b), arguments()

def stepless():
    return arguments()

def exits():
    sys.exit(0)

def with_nnx():
    from flax import nnx
    model = nnx.eval_shape(lambda: nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    return (lambda model, x: model(x)), (model, jnp.ones((8, 8)))

def with_equinox():
    import equinox as eqx
    model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 8, 8, 1, key=jax.random.key(0))
    return (lambda model, x: jax.vmap(model)(x)), (model, jnp.ones((8, 8)))

def holding(mesh):
    print("on", mesh.devices.flat[0].device_kind, dict(mesh.shape))
    spec = jax.P(mesh.axis_names[0])
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=spec, out_specs=spec), (jnp.ones(64),)

def naming(mesh):
    return jnp.sin, (jnp.ones(mesh.shape["fsdp"]),)
"""
TPU = "--cluster tpu-v5e --topology 2x2 --mesh data=4"


@pytest.fixture
def search(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_model.py").write_text(CODE)
    (tmp_path / "unfinished.py").write_text("import not_installed\n")
    (tmp_path / "garbled.py").write_text("def setup(:\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda line: (main(["search", *line.split()]), *capsys.readouterr())
    sys.modules.pop("my_model", None)


def test_prints_saves_and_reports(search, tmp_path):
    flags = "--memory-limit 2MiB --explain -o plan.json --report plan.html"
    status, output, error = search(f"my_model:setup {TPU} {flags}")
    assert (status, error) == (0, "hello\n")
    cluster = planner.Cluster("tpu-v5e", topology="2x2")
    plan = planner.load("plan.json", train, cluster).plan(*arguments())
    assert output.startswith(f"{plan}\nCostliest collectives") and "of 2 MiB" in output
    assert "Plan for train" in (tmp_path / "plan.html").read_text()


def test_the_estimate_comes_first_and_the_gain_last(search):
    status, output, _ = search(f"my_model:setup {TPU} --estimate")
    titles = "Estimate of jax.jit for train", "Plan for train", "times as quick as jax.jit"
    assert (status, sorted(titles, key=output.index)) == (0, list(titles))
    _, output, _ = search(f"my_model:with_nnx {TPU} --estimate --json")
    found = json.loads(output)
    assert found["estimate"]["gap"] is None
    assert found["gain"] == found["estimate"]["seconds"] / found["seconds"]


def test_the_files_are_written_although_the_reader_of_a_pipe_has_gone(search, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        status, _, error = search(f"my_model:flat {TPU} -o plan.json --report plan.html")
    assert (status, error) == (1, "")
    assert (tmp_path / "plan.json").exists() and (tmp_path / "plan.html").exists()


@pytest.mark.parametrize(
    ("flags", "given"),
    [
        (TPU, "TPU v5 lite {'data': 4}"),
        ("--cluster tpu-v5e --topology 2x4", "TPU v5 lite {'x': 2, 'y': 4}"),
        ("--mesh a=8", "cpu {'a': 8}"),
    ],
)
def test_a_function_that_takes_the_mesh_gets_it(search, flags, given):
    status, output, error = search(f"my_model:holding {flags}")
    assert (status, error) == (0, f"on {given}\n")
    assert output.startswith("Plan for sin")


def test_a_function_that_wants_other_axes_is_told_how_to_get_them(search):
    status, _, error = search("my_model:naming --cluster tpu-v5e --topology 2x4")
    assert status == 1 and "KeyError" in error and "{'x': 2, 'y': 4}" in error and "--mesh" in error
    status, _, error = search(f"my_model:naming {TPU}")
    assert status == 1 and "KeyError" in error and "--mesh" not in error
    assert search("my_model:naming --cluster tpu-v5e --mesh fsdp=4")[0] == 0


def test_the_arguments_need_not_be_in_a_tuple(search):
    status, output, _ = search(f"my_model:flat {TPU}")
    assert status == 0 and "a/u/0/p" in output and "float32[64, 32]" in output


def test_json_is_all_that_is_printed(search):
    status, output, _ = search("my_model.py:setup --mesh a=2,b=4 --json --verify --explain")
    found = json.loads(output)
    assert status == 0 and found["verification"]["ok"] and found["mesh"] == {"a": 2, "b": 4}
    assert found["seconds"] == found["compute_seconds"] + found["communication_seconds"]
    assert found["memory_limit"] == 2**30 and "Costliest" in found["explanation"]
    first = found["arguments"][0]
    assert (first["path"], first["shape"], len(first["spec"])) == ("a/u/0/p", [32, 128], 2)


@pytest.mark.slow
def test_a_surprise_has_its_own_status(search, monkeypatch):
    monkeypatch.setattr("planner.runtime.verification.read_peak", lambda _: 2**50)
    status, output, _ = search("my_model:setup --cluster cpu --mesh x=2,y=4 --verify")
    assert status == 3 and "Surprises" in output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "path"), [("nnx", "model/mean"), ("equinox", "model/layers/0")])
def test_frameworks_objects_get_their_own_search(search, name, path):
    status, output, _ = search(f"my_model:with_{name} {TPU}")
    assert status == 0 and path in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("my_model", "is not MODULE:FUNCTION"),
        ("my_modle:setup", "There is no module 'my_modle'"),
        ("nowhere/model.py:setup", "There is no file"),
        ("my_model:set_up", "Did you mean 'setup'"),
        ("unfinished:setup", "unfinished.py:1: No module named 'not_installed'"),
        ("garbled.py:setup", "SyntaxError"),
        ("my_model:train", "cannot be called alone"),
        ("my_model:sys", "cannot be called alone"),
        ("my_model:stepless", "returned dict, ShapeDtypeStruct"),
        ("my_model:misspelt", "the option 'memory'"),
        ("my_model:broken", "my_model.py:17: 'key'"),
        ("my_model:exits", "exited at"),
        ("my_model:untraceable", "raised TypeError at"),
        ("my_model:setup --cluster tpu-v5", "tpu-v5e"),
        ("my_model:setup --hosts 2", "--hosts sizes a cluster"),
        ("my_model:setup --mesh x=3", "JAX has 8 here"),
        ("my_model:setup --cluster h100-sxm --hosts 1 --mesh x=3", "does not cover"),
        ("my_model:setup --memory-limit lots", "14GiB"),
        ("my_model:setup --time-limit -1", "time_limit"),
        ("my_model:setup --donate 5", "has 2 positional"),
        ("my_model:setup -o missing/plan.json", "folder that does not exist"),
        ("my_model:setup --report .", "is a folder"),
        ("my_model:setup --report same -o same", "the same file"),
    ],
)
def test_an_error_is_one_line(search, line, message):
    status, output, error = search(line)
    error = error.removeprefix("hello\n")
    assert status == 1 and not output
    assert error.startswith("planner search: ") and error.count("\n") == 1 and message in error


@pytest.mark.parametrize("mesh", ["4x4", "x=0", "x=2,x=4", "=8", "x=2,"])
def test_a_bad_mesh_is_named(mesh, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["search", "a:b", "--mesh", mesh])
    assert "such as data=4,model=8" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fresh_process_makes_its_own_cpu_devices_and_shows_no_traceback(request):
    def run(flags):
        code = "import sys; from planner.cli import main; sys.exit(main())"
        command = [
            sys.executable,
            "-c",
            code,
            "search",
            "tests.cli.test_search:small",
            *flags.split(),
        ]
        return subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)

    assert "No surprises" in run("--cluster cpu --mesh x=4 --verify").stdout
    for flags, message in ("", "one device"), (f"{TPU} --memory-limit 1KiB", "does not fit"):
        done = run(flags)
        assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def small():
    return train, arguments()
