"""Hugging Face models on their way to ONNX."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import starting
from families import BERT, GPT2, Family
from harness import write_job
from nebula import job as jobs
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.models import pytorch_export
from nebula.models.pytorch_tracing import Signature


def job_for(family, folder):
    family.save(folder)
    model = {"source": "model", "task": family.task}
    return write_job(folder / "job.toml", model=model, data={"train": "rows.safetensors"})


def exported(job, *overrides):
    """The graph's file, and the weights that it refers to."""
    source = Inputs(jobs.load(job, overrides)).model
    return source.graph, starting.weights(source)


def metadata(model):
    return {entry.key: json.loads(entry.value) for entry in model.metadata_props}


@pytest.mark.parametrize(("family", "dropouts"), [(BERT, 11), (GPT2, 10)], ids=str)
def test_names_ties_and_dropout_are_kept(family, dropouts, tmp_path):
    graph, weights = exported(job_for(family, tmp_path))
    model = onnx.load(graph, load_external_data=False)
    parameters = dict(family.build().named_parameters())
    assert metadata(model)["nebula.weights"] == sorted(parameters)
    for tensor in model.graph.initializer:
        np.testing.assert_equal(weights[tensor.name], parameters[tensor.name].detach().numpy())
    assert [len(node.input) for node in model.graph.node if node.op_type == "Dropout"] == [
        3
    ] * dropouts


def test_the_seed_draws_a_new_head_and_random_weights(tmp_path):
    job = job_for(BERT, tmp_path)
    BERT.build().bert.save_pretrained(tmp_path / "model")
    body, head = "bert.pooler.dense.weight", "classifier.weight"

    graph, first = exported(job)
    assert metadata(onnx.load(graph, load_external_data=False))["nebula.fresh_weights"] == [
        "classifier.bias",
        head,
    ]
    _, second = exported(job, "train.seed=1")
    assert np.array_equal(first[body], second[body])
    assert not np.array_equal(first[head], second[head])
    assert first[head].std() == pytest.approx(0.02, rel=0.25)

    (tmp_path / "model/model.safetensors").unlink()
    _, random = exported(job, "model.init=random")
    assert random[body].std() == pytest.approx(0.02, rel=0.1)


def test_the_first_releases_model_has_pytorchs_draws_and_a_head_kept_by_size(tmp_path):
    job = job_for(BERT, tmp_path)
    tagger = Family("bert", "token-classification", BERT.config).build()
    tagger.save_pretrained(tmp_path / "model")
    source = Inputs(jobs.load(job)).first_release().model
    torch.manual_seed(0)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    np.testing.assert_equal(
        starting.weights(source),
        {name: tensor.numpy() for name, tensor in plain.state_dict().items()},
    )
    described = metadata(onnx.load(source.graph, load_external_data=False))
    assert described["nebula.fresh_weights"] == [
        "bert.pooler.dense.bias",
        "bert.pooler.dense.weight",
    ]
    assert described["nebula.head_weights"] == []


def test_the_cache_goes_by_content_and_needs_no_pytorch(tmp_path):
    (tmp_path / "copy").mkdir()
    graph, _ = exported(job_for(BERT, tmp_path))
    script = (
        "import sys, pathlib, nebula.job, nebula.inputs\n"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'multiprocessing.spawn']))\n"
        "print(nebula.inputs.Inputs(nebula.job.load(pathlib.Path(sys.argv[1]))).model.graph)"
    )
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path}\n{script}"]
    found = subprocess.check_output([*command, job_for(BERT, tmp_path / "copy")], text=True)
    assert found.strip() == str(graph)

    changed = BERT.build()
    changed.classifier.bias.data += 1
    changed.save_pretrained(tmp_path / "model")
    assert exported(tmp_path / "job.toml")[0] != graph


class Tiny(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embedding = torch.nn.Embedding(8, 4)
        self.head = torch.nn.Linear(4, 8, bias=False)
        self.head.weight = self.embedding.weight
        self.finish = finish

    def forward(self, input_ids):
        return self.finish(self.head(self.embedding(input_ids)))


def export_tiny(model, folder):
    inputs = {"input_ids": ("batch", "sequence")}
    signature = Signature(inputs, lambda model, inputs: model(**inputs))
    pytorch_export.export(model, signature, folder, {})


def test_a_wrong_trace_gives_way_to_torch_export(tmp_path):
    def divide_by_length(x):
        # As a Python number, the example's length becomes a constant of the trace.
        return x / (int(x.shape[1]) if torch.jit.is_tracing() else x.shape[1])

    model = Tiny(divide_by_length)
    export_tiny(model, tmp_path)
    assert metadata(onnx.load(tmp_path / "model.onnx"))["nebula.weights"] == ["embedding.weight"]
    ids = torch.randint(8, [5, 2])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"input_ids": ids.numpy()})
    np.testing.assert_allclose(logits, model(ids).detach(), rtol=1e-5, atol=1e-6)


def test_a_model_that_no_exporter_gets_right_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"(?s)by tracing: .*differs.*by torch\.export"):
        export_tiny(Tiny(lambda x: x + x.sum().item() if x.sum() > -1e9 else x), tmp_path)


def test_a_refusal_prints_no_graph(tmp_path, capfd):
    with pytest.raises(InputError, match="histc") as refusal:
        export_tiny(Tiny(lambda x: x + torch.histc(x, 8) if x.sum() > -1e9 else x), tmp_path)
    assert len(str(refusal.value)) < 600
    assert capfd.readouterr() == ("", "")
