"""A user's ONNX file, and the files that hold its external data."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from nebula import cache
from nebula.job import Job


class OnnxFile:
    def __init__(self, job: Job) -> None:
        self._file = Path(job.model.source)
        if not self._file.is_file():
            raise job.error("model.source", f"there is no file {self._file}")

    @property
    def graph(self) -> Path:
        return self._file

    def digest(self) -> str:
        return cache.digest([cache.file_digest(f) for f in (self._file, *self.external_files())])

    def external_files(self) -> list[Path]:
        key = cache.file_digest(self._file)
        listed = cache.entry("external-files", key, self._list_external_files) / "files.json"
        files = (external_file(self._file, place) for place in json.loads(listed.read_text()))
        return [file for file in files if file]

    def _list_external_files(self, out: Path) -> None:
        try:
            model = onnx.load(self._file, load_external_data=False)
        except DecodeError:
            model = onnx.ModelProto()  # The compiler reports it.
        places = (entry for tensor in tensors(model) for entry in tensor.external_data)
        locations = sorted({entry.value for entry in places if entry.key == "location"})
        (out / "files.json").write_text(json.dumps(locations))


def external_file(graph: Path, location: str) -> Path | None:
    """None for a file that is absent or outside the model's folder; links may lead out."""
    path = Path(location)
    is_inside = not path.is_absolute() and ".." not in path.parts
    file = graph.parent / path
    return file if is_inside and file.is_file() else None


def turn_off_dropout(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.op_type == "Dropout":
            del node.input[1:]


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of branches and local functions too."""
    for body in (model.graph, *model.functions):
        yield from _with_branches(body.node)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The main graph's initializers, and then all others."""
    yield from model.graph.initializer
    for node in nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.g.initializer


def _with_branches(body: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in body:
        yield node
        for attribute in node.attribute:
            yield from _with_branches(attribute.g.node)
