"""Prints the Markdown tables that the benchmark scripts report in, a row at a time."""


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*headings: str) -> None:
    print_row(*headings)
    print("|---" * len(headings) + "|", flush=True)
