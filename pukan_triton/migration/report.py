"""What `accelerate` and `convert` did."""

from dataclasses import dataclass, field

from ..tools.markdown import table


class Unsupported(Exception):
    """Why a layer cannot be swapped. A `lasting` reason is not worth looking into again when the layer changes."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


@dataclass(frozen=True)
class Entry:
    name: str  # as in `named_modules`; "" for the root
    kind: str
    swapped: bool
    note: str  # what it became, or why it was skipped
    error: float | None = None  # relative RMS, against the original layer


@dataclass(repr=False)
class Report:
    """Prints as a table. The last four fields are `convert`'s."""

    entries: list[Entry] = field(default_factory=list)
    error: float | None = None  # of the model's output on held-out examples: the worst column's RMS over its spread
    gradient_error: float | None = None  # of its input gradient
    parameter_growth: float | None = None  # new count over old
    left_behind: list[str] = field(default_factory=list)  # methods that the new modules lack

    @property
    def swapped(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.swapped]

    @property
    def skipped(self) -> list[str]:
        return [entry.name for entry in self.entries if not entry.swapped]

    def __repr__(self) -> str:
        rows = [("layer", "kind", "result", "error", "note")]
        for entry in self.entries:
            error = "" if entry.error is None else f"{entry.error:.1e}"
            rows.append(
                (entry.name or "(root)", entry.kind, "swapped" if entry.swapped else "skipped", error, entry.note)
            )
        lines = [table(rows) if self.entries else "No KAN layer found."]
        if self.error is not None:
            lines.append(f"Output error on held-out examples: {self.error:.1e}")
        if self.gradient_error is not None:
            lines.append(f"Input gradient error: {self.gradient_error:.1e}")
        if self.parameter_growth is not None:
            lines.append(f"Parameters: {self.parameter_growth:.2f} times as many")
        if self.left_behind:
            lines.append(f"Methods left behind: {', '.join(self.left_behind)}")
        return "\n".join(lines)
