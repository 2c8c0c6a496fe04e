"""Finds the files of a checkpoint, in a folder or on the Hugging Face Hub, and opens them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fusile.errors import CheckpointError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Files:
    name: str  # This is a folder, or the name of a model on the Hub.
    options: dict[str, Any]  # These are the arguments that say how to download, such as `revision`.

    def find(self, file: str) -> str | None:
        """Return the path of a file, which is downloaded if need be, or None if the checkpoint lacks it."""
        from transformers.utils import cached_file

        path: str | None = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)
        return path

    def json(self, file: str) -> Any:
        """Return the contents of a JSON file, or None if the checkpoint lacks it."""
        if (path := self.find(file)) is None:
            return None
        try:
            return json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path} is truncated or damaged: {error}") from None

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors of all shards. The files are mapped into memory, so nothing is read yet."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        # `save_pretrained` can leave an old index beside a single file, and transformers then takes the file.
        index = None if self.find(_WEIGHTS) else self.json(_INDEX)
        listed: dict[str, str] = index["weight_map"] if index else {}
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(listed.values())) or [_WEIGHTS]:
            if (path := self.find(shard)) is None:
                raise CheckpointError(f"{self.name} lacks the file {shard}")
            try:
                tensors |= load_file(path)
            except SafetensorError as error:
                raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
        for key, shard in listed.items():
            if key not in tensors:
                raise CheckpointError(f"the checkpoint lacks {key}, which {_INDEX} places in {shard}")
        return tensors
