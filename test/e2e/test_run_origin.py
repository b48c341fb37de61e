"""A run of real clouds remembers its classes and its hub commit, and needs no data to export."""

import json
import shutil
from types import SimpleNamespace

import pytest

import bare_clouds
import text_tasks
from harness import read_lines, topology, write_job
from nebula import cache
from nebula import job as jobs
from nebula.cli import main
from nebula.errors import InputError
from nebula.export import checkpoint
from nebula.export.origin import Origin
from nebula.models import hub
from nebula.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing

CLASSES = ["bitter", "joyful", "seldom"]
FIRST, SECOND = "1" * 40, "2" * 40
MIRROR = "--set=cloud.rented.mirror_to=home"


def nebula(*arguments):
    return main(list(map(str, arguments)))


def write_rows(file, names):
    labels = [*names[:2] * 8, names[2]]
    words = text_tasks.WORDS * 2
    rows = [{"text": " ".join(words[i : i + 4]), "label": name} for i, name in enumerate(labels)]
    text_tasks.write_records(file, rows)


def serve(patch, snapshots, main_branch):
    """Stands in for the hub's client, as a new process would find it."""
    patch.setattr(hub, "_download", lambda _, revision, __: snapshots / (revision or main_branch))
    patch.setattr(hub, "_commits", {})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origin")
    source = text_tasks.write_description("bert", folder / "hub" / FIRST)
    text_tasks.write_model(source, TASKS["masked-lm"])
    later = shutil.copytree(source, folder / "hub" / SECOND)
    text_tasks.write_model(later, TASKS["masked-lm"], initializer_range=0.1)
    write_rows(folder / "rows.jsonl", CLASSES)
    job = write_job(
        folder / "job.toml",
        model={"source": "org/tiny", "task": "classification", "lora": {"rank": 2}},
        data={"train": "rows.jsonl", "eval": "rows.jsonl", "buckets": 1},
        train={"steps": 4, "batch_size": 8, "micro_batches": 1, "learning_rate": 0.02}
        | {"checkpoint_every": 2},
        **topology(2),
    )
    with pytest.MonkeyPatch.context() as patch:
        serve(patch, folder / "hub", FIRST)
        assert nebula("compile", job, "--out", folder / "bundles", MIRROR) == 0
    compiled = SimpleNamespace(folder=folder, clouds=("home", "rented"), links=[("home", "rented")])
    with bare_clouds.Run(compiled, folder) as clouds:
        clouds.finish()
    return folder


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    """A copy of the run, after the hub's main branch has moved."""
    folder = shutil.copytree(finished, tmp_path / "copy")
    serve(monkeypatch, folder / "hub", SECOND)
    job, out = folder / "job.toml", folder / "out"

    def export(*options):
        return nebula("export", job, folder / "home", folder / "rented", "--out", out, *options)

    lines = [
        line for name in ("home", "rented") for line in read_lines(folder / name / "eval.jsonl")
    ]
    loss = next(line["loss"] for line in reversed(lines) if line.get("loss") is not None)
    return SimpleNamespace(folder=folder, job=job, out=out, export=export, loss=loss)


def classes(run):
    return list(json.loads((run.out / "model/config.json").read_text())["id2label"].values())


def test_only_the_owner_of_the_data_learns_the_classes(finished):
    def knows(cloud):
        files = [*finished.glob(f"bundles/{cloud}/**/*"), *finished.glob(f"{cloud}/**/*")]
        return any(b"joyful" in file.read_bytes() for file in files if file.is_file())

    assert knows("home")
    assert not knows("rented")


def test_names_and_commit_come_from_the_run(run, capsys):
    (run.folder / "rows.jsonl").unlink()
    assert run.export() == 0
    assert classes(run) == CLASSES
    assert json.loads((run.out / "adapter/adapter_config.json").read_text())["revision"] == FIRST

    write_rows(run.folder / "rows.jsonl", ["zesty", *CLASSES[1:]])
    assert run.export("--set=train.seed=5") == 0
    assert classes(run) == CLASSES
    capsys.readouterr()
    assert nebula("eval", run.job, run.out) == 2
    assert "zesty" in capsys.readouterr().err


def test_an_adapter_names_its_own_classes(run, capsys, monkeypatch):
    assert run.export() == 0
    config = json.loads((file := run.out / "adapter/adapter_config.json").read_text())
    file.write_text(
        json.dumps(config | {"base_model_name_or_path": str(run.folder / "hub" / FIRST)})
    )
    shutil.copy(run.folder / "rows.jsonl", run.folder / "eval.jsonl")
    write_rows(run.folder / "rows.jsonl", ["zesty", *CLASSES[1:]])
    for name in ("model", "adapter"):
        serve(monkeypatch, run.folder / "hub", SECOND)
        capsys.readouterr()
        assert nebula("eval", run.job, run.out / name, "--json", "--set=data.eval=eval.jsonl") == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(run.loss, 1e-4)


def test_a_run_does_not_go_on_with_its_classes_in_other_places(run, capsys):
    write_rows(run.folder / "rows.jsonl", ["zesty", *CLASSES[1:]])
    earlier = ["--from", run.folder / "home", run.folder / "rented"]
    assert nebula("compile", run.job, "--out", run.folder / "next", *earlier) == 2
    assert "the earlier run has the classes" in capsys.readouterr().err


def test_a_mirror_stands_in_for_its_cloud(run):
    assert run.export() == 0
    whole = (run.out / "model/model.safetensors").read_bytes()
    assert nebula("export", run.job, run.folder / "home", "--out", run.folder / "alone") == 0
    assert (run.folder / "alone/model/model.safetensors").read_bytes() == whole


def test_a_folder_that_is_behind_is_named(run, capsys):
    shutil.rmtree(run.folder / "home/mirrors")
    shutil.rmtree(run.folder / "rented/checkpoints/step-4")
    assert run.export() == 0
    said = " ".join(capsys.readouterr().err.split())
    assert f"has reached step 4, which {run.folder}/rented/checkpoints lacks" in said
    assert json.loads((run.out / "model/nebula.json").read_text())["step"] == 2


def test_a_damaged_cache_is_made_again(run, monkeypatch):
    assert run.export() == 0
    whole = {file.name: file.read_bytes() for file in (run.out / "model").iterdir()}
    files = list(cache.root().glob("models/*/sources.json"))
    assert files
    for file in files:
        file.write_text(file.read_text().replace('"offset": ', '"offset": 1'))
    assert run.export() == 0
    assert {file.name: file.read_bytes() for file in (run.out / "model").iterdir()} == whole


@pytest.mark.parametrize(
    ("pattern", "old", "new", "message"),
    [
        (f"hub/{FIRST}/config.json", '"gelu"', '"relu"', "config.json has changed"),
        (f"hub/{FIRST}/tokenizer.json", '"film"', '"flim"', "tokenizer.json has changed"),
        (
            "home/checkpoints/step-4/state.json",
            "joyful",
            "joyfvl",
            "has changed since it was saved",
        ),
    ],
)
def test_what_has_changed_is_refused(run, capsys, pattern, old, new, message):
    (file,) = run.folder.glob(pattern)
    file.write_text(file.read_text().replace(old, new))
    assert run.export() == 2
    assert message in capsys.readouterr().err
    assert not run.out.exists()


def test_a_run_that_recorded_no_classes(run, capsys):
    """Those of release 0.1 did not."""
    job, folders = jobs.load(run.job), [run.folder / "home", run.folder / "rented"]
    for file in run.folder.glob("*/checkpoints/*/state.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"model": {}}))

    def names():
        return Origin(checkpoint.find(job, folders, None), None).class_names(job)

    write_rows(run.folder / "rows.jsonl", ["zesty", *CLASSES[1:]])
    assert names() == CLASSES
    shutil.rmtree(run.folder / "bundles")
    with pytest.raises(InputError, match="do not give the run's accuracy"):
        names()
    write_rows(run.folder / "rows.jsonl", CLASSES)
    capsys.readouterr()
    assert names() == CLASSES
    assert "did not record" not in capsys.readouterr().err
