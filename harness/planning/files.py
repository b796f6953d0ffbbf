"""The files that a sweep's models need, each found, fetched and checked once."""

from pathlib import Path

from harness.checkpoints.sources import content_id, fetch_weights, is_from_hub, locate
from harness.checkpoints.weightfiles import check_whole
from harness.config import Model
from harness.errors import BadInput
from harness.worker.job import Source


class Files:
    def __init__(self) -> None:
        self._sources: dict[tuple[str, str | None], Source] = {}
        self._fetched: set[str] = set()

    def find(self, model: Model) -> list[Source]:
        """The model's own source, unless it is only a shape, then its tokenizer's. No weights are fetched."""
        sources = [] if model.shape else [self._source(model.name, model.revision)]
        if sources and not (Path(sources[0].folder) / "config.json").is_file():
            raise BadInput(
                f"{model.name} has no config.json, so it is not a transformers checkpoint.\n"
                "GGUF, ONNX and adapter files are not supported. Name the model that they came from."
            )
        if model.tokenizer and (model.shape or model.tokenizer != model.name):
            sources.append(self._source(model.tokenizer, None))
        return sources

    def pin(self, model: Model, commit: str) -> None:
        """Use this commit of a hub model, wherever its branch points now."""
        if is_from_hub(model.name):
            self._sources[model.name, model.revision] = self._source(model.name, commit)

    def fetch(self, model: Model, download: bool) -> None:
        """Make sure that the model's weights are here and whole, and give a local folder its revision."""
        if model.shape:
            return
        source = self._source(model.name, model.revision)
        folder = Path(source.folder)
        if model.weights == "pretrained" and source.folder not in self._fetched and (download or not source.from_hub):
            check_whole(fetch_weights(model.name, folder))
            self._fetched.add(source.folder)
        source.revision = source.revision or content_id(folder)

    def _source(self, name: str, revision: str | None) -> Source:
        if (name, revision) not in self._sources:
            folder, from_hub = locate(name, revision), is_from_hub(name)
            self._sources[name, revision] = Source(name, str(folder), from_hub, folder.name if from_hub else None)
        return self._sources[name, revision]
