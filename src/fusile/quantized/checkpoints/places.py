"""Finds where in a model each tensor of a checkpoint belongs.

A checkpoint's names are often not the model's. transformers has rules that rename them, and others that merge or split
tensors. Its renamings are applied here. Of the other rules, only the stacking of experts can be done to packed data.
"""

import re
from dataclasses import dataclass
from typing import Any

from fusile.quantized.stored import EXPERT_NAMES

_ONE_EXPERT = re.compile(r"(?P<holder>.*)\.(?P<expert>\d+)\.(?P<part>\w+)\.weight")
# These rules stack the experts, and then put the rows of gate and up one after the other.
_STACKING = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]


@dataclass(frozen=True)
class Place:
    """For example, `experts.3.up_proj.weight` is part 1 of 2 of expert 3, in the parameter `experts.gate_up_proj`."""

    parameter: str
    expert: int | None = None
    part: int = 0
    parts: int = 1
    has_rule: bool = False  # One of transformers' rules converts the tensor, if it is given unquantized.
    is_packable: bool = True  # What that rule does can be done to packed data too.
    may_be_transposed: bool = False  # That rule transposes the tensor if its shape does not fit.


class Places:
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        self._reversed_renamings = [rule.reverse_transform() for rule in reversed(self._renamings)]
        self._converters = [rule for rule in rules if hasattr(rule, "operations")]
        self._model, self._names = model, set(model.state_dict())

    def renamed(self, key: str) -> str:
        for rule in self._renamings:
            key = rule.rename_source_key(key)[0]
        return key

    def aliases(self, key: str) -> list[str]:
        """Return the names by which a configuration may know a tensor: the model's, or its first checkpoints'."""
        renamed = original = self.renamed(key)
        for rule in self._reversed_renamings:
            original = rule.rename_source_key(original)[0]
        return list(dict.fromkeys([key, original, *self.spellings(renamed)]))

    def spellings(self, name: str) -> tuple[str, ...]:
        """A checkpoint can be loaded with and without the model's head, which adds or removes a prefix."""
        prefix = f"{self._model.base_model_prefix}."
        return name, prefix + name, name.removeprefix(prefix)

    def find(self, key: str) -> Place | None:
        """Return the place of the tensor, or None if the model has no use for it."""
        renamed = self.renamed(key)
        for rule in self._converters:
            target, pattern = rule.rename_source_key(renamed)
            if pattern is not None and (parameter := self._existing(target)):
                return _converted(rule, pattern, renamed, parameter)
        if parameter := self._existing(renamed) or self._existing(key):
            return Place(parameter)
        return self._of_one_expert(renamed)

    def _existing(self, name: str) -> str | None:
        return next((spelling for spelling in self.spellings(name) if spelling in self._names), None)

    def _of_one_expert(self, name: str) -> Place | None:
        """Quantizers store experts one by one even for models such as Llama 4, whose own checkpoints do not."""
        if (match := _ONE_EXPERT.fullmatch(name)) is None:
            return None
        for names in EXPERT_NAMES:
            for layer, parts in names.items():
                if match["part"] in parts and (parameter := self._existing(f"{match['holder']}.{layer}")):
                    experts = self._model.get_submodule(parameter.rpartition(".")[0])
                    if getattr(experts, "is_concatenated", True):  # Otherwise the rows of gate and up alternate.
                        return Place(parameter, int(match["expert"]), parts.index(match["part"]), len(parts))
        return None


def _converted(rule: Any, pattern: str, name: str, parameter: str) -> Place:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
    if steps in _STACKING and (match := _ONE_EXPERT.fullmatch(name)):
        sources = rule.source_patterns
        return Place(parameter, int(match["expert"]), sources.index(pattern), len(sources), has_rule=True)
    only_transposes = len(steps) == 1 and getattr(rule.operations[0], "check_dims", False)
    return Place(parameter, has_rule=True, is_packable=only_transposes, may_be_transposed=only_transposes)
