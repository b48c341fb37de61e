"""A user's ONNX file. It comes back as the same graph with trained weights."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, set_external_data, uses_external_data

from nebula import cache
from nebula.job import Job
from nebula.models import low_rank_split
from nebula.models.source import GRAPH_FILE
from nebula.models.trained_weights import TrainedWeights

_DATA_FILE = f"{GRAPH_FILE}.data"
# External data that starts on a page can be mapped rather than read.
_ALIGNMENT = 4096


class OnnxFile:
    def __init__(self, job: Job, export: Path | None = None) -> None:
        """`export` is Nebula's own training graph of the job's model, if that is no ONNX file."""
        self._job = job
        self._file = export or Path(job.model.source)
        self._is_export = export is not None
        if not self._file.is_file():
            raise job.error("model.source", f"there is no file {self._file}")

    @property
    def graph(self) -> Path:
        return self._file

    def digest(self) -> str:
        graph = cache.file_digest(self._file)
        listed = cache.entry("external-files", graph, self._list_external_files) / "files.json"
        files = [self._external_file(location) for location in json.loads(listed.read_text())]
        return cache.digest([graph, *(cache.file_digest(file) for file in files if file)])

    def write(self, trained: TrainedWeights, out: Path) -> None:
        try:
            model = onnx.load(self._file, load_external_data=False)
        except DecodeError as failure:
            raise self._job.error("model.source", f"{self._file} is no ONNX file") from failure
        _separate_aliases(model.graph, trained)
        trained.check_names(tensor.name for tensor in model.graph.initializer)
        if trained.split:
            low_rank_split.apply(model, trained.split, trained.split_factors())
        if self._is_export:
            turn_off_dropout(model.graph)
        with ExitStack() as stack:
            data_file = None
            for tensor in _tensors(model.graph):
                if is_external := uses_external_data(tensor):
                    tensor.raw_data = self._read_external(tensor)
                    tensor.data_location = TensorProto.DEFAULT
                if tensor.name in trained:
                    _assign(tensor, trained)
                if is_external:
                    data_file = data_file or stack.enter_context((out / _DATA_FILE).open("wb"))
                    _move_out(tensor, data_file)
        onnx.save(model, out / GRAPH_FILE)

    def _list_external_files(self, out: Path) -> None:
        try:
            graph = onnx.load(self._file, load_external_data=False).graph
        except DecodeError:
            graph = onnx.GraphProto()  # The compiler reports it.
        places = (entry for tensor in _tensors(graph) for entry in tensor.external_data)
        locations = sorted({entry.value for entry in places if entry.key == "location"})
        (out / "files.json").write_text(json.dumps(locations))

    def _external_file(self, location: str) -> Path | None:
        """None for a file that is absent or outside the model's folder; links may lead out."""
        path = Path(location)
        is_inside = not path.is_absolute() and ".." not in path.parts
        file = self._file.parent / path
        return file if is_inside and file.is_file() else None

    def _read_external(self, tensor: TensorProto) -> bytes:
        place = ExternalDataInfo(tensor)
        if not (file := self._external_file(place.location)):
            raise self._job.error(
                "model.source", f'{tensor.name} lies in "{place.location}", not beside the model'
            )
        with file.open("rb") as stream:
            stream.seek(place.offset or 0)
            return stream.read(place.length)


def turn_off_dropout(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.op_type == "Dropout":
            del node.input[1:]


def _tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)


def _separate_aliases(graph: onnx.GraphProto, trained: TrainedWeights) -> None:
    """Gives an initializer of its own to each `Identity` alias that trained apart."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in initializers:
            alias, original = node.output[0], initializers[node.input[0]]
            initializers[alias] = original
            if alias in trained:
                graph.node.remove(node)
                graph.initializer.append(original)
                graph.initializer[-1].name = alias


def _assign(tensor: TensorProto, trained: TrainedWeights) -> None:
    values = trained.value(
        tensor.name, tensor.dims, lambda: numpy_helper.to_array(tensor).astype("f4")
    )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(values.astype(dtype, copy=False), tensor.name))


def _move_out(tensor: TensorProto, data_file: BinaryIO) -> None:
    data_file.write(bytes(-data_file.tell() % _ALIGNMENT))
    offset = data_file.tell()
    length = data_file.write(tensor.raw_data)
    set_external_data(tensor, _DATA_FILE, offset, length)
    tensor.ClearField("raw_data")
