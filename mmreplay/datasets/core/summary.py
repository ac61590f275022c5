"""What an import or an export returns."""

from dataclasses import dataclass, field


@dataclass
class Summary:
    """What an import or export did. `notes` has what the format could not tell or hold."""

    format: str
    transitions: int = 0
    episodes: int = 0
    notes: list[str] = field(default_factory=list)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        counts = (self.transitions, "transition"), (self.episodes, "episode")
        head = " in ".join(f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in counts)
        head += f", as {self.format}"
        return "\n".join([head, *(f"- {note}" for note in self.notes)])


Summary.__module__ = "mmreplay"  # Saved pickles then name no private module.
