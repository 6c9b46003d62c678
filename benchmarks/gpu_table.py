"""Turns the measurements of `gpu_compare` into Markdown, and judges them against the goals."""

TITLES = {
    "copy": "The copy",
    "tracejit": "tracejit",
    "cupy": "CuPy",
    "torch": "PyTorch",
    "jax": "JAX",
    "drjit": "Dr.Jit",
}
STREAMING = ("stream", "map_reduce", "block_sum_16")
SCANS = ("cumsum", "block_scan_1k", "compress")
CONTENDED = ("scatter_add_256", "scatter_add_runs")


def plain(found):
    return f"{found:.4g} ms" if isinstance(found, float) else found or "no version"


def rows(*lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


class Table:
    def __init__(self, names, results, traffic):
        """`results` is by library and then workload. `traffic` is bytes read and written."""
        self.names, self.traffic = names, traffic
        self.skipped = {key: found for key, found in results.items() if isinstance(found, str)}
        self.results = {key: found for key, found in results.items() if key not in self.skipped}
        self.peers = [key for key in self.results if key not in ("copy", "tracejit")]

    def time(self, library, name):
        found = self.results.get(library, {}).get(name)
        return found if isinstance(found, float) else None

    def ratio(self, above, below, name):
        first, second = self.time(above, name), self.time(below, name)
        return first and second and first / second

    def bandwidth(self, library, name):
        """In GB/s."""
        time = self.time(library, name)
        return time and self.traffic[name] / time / 1e6

    def share(self, name):
        ours, copy = self.bandwidth("tracejit", name), self.bandwidth("copy", "copy")
        return ours and copy and ours / copy

    def cell(self, library, name):
        time = self.time(library, name)
        if time is None:
            return "see below" if library in self.skipped or self.results[library][name] else ""
        ratio = library != "tracejit" and self.ratio(library, "tracejit", name)
        return f"{time:.3g} ({ratio:.2f}x)" if ratio else f"{time:.3g}"

    def times(self):
        def line(name):
            share = name in (*STREAMING, "transcendental") and self.share(name)
            ours = [f"`{name}`", self.cell("tracejit", name), f"{share:.0%}" if share else ""]
            return ours + [self.cell(peer, name) for peer in self.peers]

        head = ["Workload", "tracejit", "Share of copy", *(TITLES[peer] for peer in self.peers)]
        return rows(head, ["---"] + ["--:"] * (len(head) - 1), *map(line, self.names))

    def goal(self, name):
        """Its wording, the figure if there is one, that figure's format, and whether it is met."""
        if name in STREAMING:
            value = self.share(name)
            return "at least 85% of copy bandwidth", value, "{:.1%}", value and value >= 0.85
        if name in SCANS:
            value = self.ratio("tracejit", "cupy", name)
            return "at most 1.2x CuPy's time", value, "{:.2f}x", value and value <= 1.2
        value = self.ratio("torch", "tracejit", name)
        return "2x as fast as PyTorch's `index_add_`", value, "{:.2f}x", value and value >= 2

    def goals(self):
        def line(name):
            wording, value, form, met = self.goal(name)
            verdict = [form.format(value), "met" if met else "**missed**"] if value else None
            return [f"`{name}`", wording, *(verdict or ["", "not measured"])]

        lines = [line(name) for name in (*STREAMING, *SCANS, *CONTENDED) if name in self.names]
        head = ["Workload", "Goal", "Measured", "Verdict"], ["---", "---", "--:", "---"]
        return lines and rows(*head, *lines)

    def notes(self):
        lines = [f"- {TITLES[key]} was skipped: {reason}" for key, reason in self.skipped.items()]
        for library, results in self.results.items():
            by_reason = {}
            for name, found in results.items():
                if isinstance(found, str):
                    by_reason.setdefault(found, []).append(f"`{name}`")
            for reason, names in by_reason.items():
                lines.append(f"- {TITLES[library]} on {', '.join(names)}: {reason}")
        return "\n".join(lines)

    def markdown(self, options, batch):
        copy = self.bandwidth("copy", "copy")
        preface = [
            f"The longest arrays have 2^{options.size.bit_length() - 1} elements.",
            copy and f"A device-to-device copy reads and writes {copy:.4g} GB/s in all.",
            f"Times are milliseconds a call, over up to {batch} calls and then a wait for the GPU.",
            "Every answer is checked. A ratio above 1 means that tracejit is faster.",
            "A blank means that the peer has no version of the workload.",
            "torch" in self.peers and "PyTorch runs eagerly, without `torch.compile`.",
            options.cpu_peers and "**The peers ran on the CPU, so these figures mean nothing.**",
        ]
        parts = "\n".join(filter(None, preface)), self.times(), self.goals(), self.notes()
        return "\n\n".join(filter(None, parts))
