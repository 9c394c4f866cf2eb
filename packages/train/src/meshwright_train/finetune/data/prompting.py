"""What a model must be given, and where it must stop, to meet at inference what it met in training."""

from dataclasses import dataclass, field
from typing import Any

from meshwright_train.finetune.data.records import Chat


@dataclass(frozen=True)
class Prompting:
    """Of some rows. `system` and `variables` are what all their chats agree on."""

    has_chats: bool = False
    system: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()

    @classmethod
    def of_chat(cls, chat: Chat, end_tokens: frozenset[int]) -> "Prompting":
        """That of one row.

        Args:
            chat: The row.
            end_tokens: The ids that end its trained replies.
        """
        first = chat.messages[0]
        system = first["content"] if first["role"] in ("system", "developer") else None
        return cls(True, system, chat.variables, end_tokens)

    def habits(self) -> dict[str, Any]:
        """The arguments of `Pretrained.remember`, as JSON values."""
        form = "chat" if self.has_chats else "text"
        prompting = {"form": form, "system": self.system, "template_variables": self.variables}
        return {"stop_tokens": sorted(self.end_tokens), "prompting": prompting}

    def __or__(self, other: "Prompting") -> "Prompting":
        if not (self.has_chats and other.has_chats):
            return self if self.has_chats else other
        system = self.system if self.system == other.system else None
        shared = self.variables.keys() & other.variables.keys()
        variables = {key: self.variables[key] for key in sorted(shared) if self.variables[key] == other.variables[key]}
        return Prompting(True, system, variables, self.end_tokens | other.end_tokens)
