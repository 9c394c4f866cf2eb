"""How to prompt a trained model, and where it must stop, so that it meets at inference what it met in training."""

from dataclasses import dataclass, field
from typing import Any

from meshwright_train.finetune.data.records import IMAGE_MARK, Chat


@dataclass(frozen=True)
class Prompting:
    """How some examples prompt the model. `a | b` is that of the examples of both.

    Attributes:
        has_chats: Whether any of them is a chat.
        system: The system prompt, if all the chats have the same one.
        variables: The template variables on which all the chats agree.
        end_tokens: The ids that end any trained reply.
    """

    has_chats: bool = False
    system: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()

    @classmethod
    def of_chat(cls, chat: Chat, end_tokens: frozenset[int]) -> "Prompting":
        """The prompting of one chat.

        Args:
            chat: The chat.
            end_tokens: The ids that end its trained replies.
        """
        first_message = chat.messages[0]
        system = first_message["content"] if first_message["role"] in ("system", "developer") else None
        if chat.images and system is not None and IMAGE_MARK in system:
            system = None
        return cls(has_chats=True, system=system, variables=chat.variables, end_tokens=end_tokens)

    def habits(self) -> dict[str, Any]:
        """The settings that a saved model keeps for inference: the arguments of `Pretrained.remember`, as JSON."""
        row_format = "chat" if self.has_chats else "text"
        prompting = {"form": row_format, "system": self.system, "template_variables": self.variables}
        return {"stop_tokens": sorted(self.end_tokens), "prompting": prompting}

    def __or__(self, other: "Prompting") -> "Prompting":
        if not self.has_chats:
            return other
        if not other.has_chats:
            return self
        system = self.system if self.system == other.system else None
        shared_names = sorted(self.variables.keys() & other.variables.keys())
        variables = {key: self.variables[key] for key in shared_names if self.variables[key] == other.variables[key]}
        end_tokens = self.end_tokens | other.end_tokens
        return Prompting(has_chats=True, system=system, variables=variables, end_tokens=end_tokens)
