"""A Hugging Face model as it is before training, in the forms that tests compare with."""

import shutil

from nebula.export import onnx_model
from nebula.export.trained_weights import TrainedWeights
from nebula.export.verification import TrainedModel
from nebula.inputs import Inputs


def weights(source):
    """Of a `StartingModel`, by their names in its graph."""
    found = source.weights
    return {name: found.read(name) for name in found.extents}


def untrained(job):
    source = Inputs(job).model
    nothing = TrainedWeights(job, {}, [])
    return TrainedModel(job, source.graph, nothing, source.folder, shards=source.shards)


def onnx_file(job, folder):
    """One that holds its weights, with the tokenizer beside it."""
    model = untrained(job)
    shutil.copytree(model.graph.parent, folder, dirs_exist_ok=True)
    onnx_model.write(model, folder)
    return folder / "model.onnx"
