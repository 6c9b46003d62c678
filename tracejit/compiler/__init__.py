"""From graphs to kernels. Every decision is made here, above the back ends.

1. `terms` is the input: a graph as plain data, in which `choice` has settled what depends on sizes.
2. `nests` replaces reductions along axes, and their neighbours, by loop nests.
3. `schedule` cuts the graph into fusions, one for each kernel.
4. `lower` turns a fusion into a kernel. For that, `values` emits the code for terms, `expand`
   supplies the operations that the target lacks, and a *sink* writes each output. Sinks and loop
   structures are in `cpu` and `gpu`, with what those share in `strategies`.

A *position* is always a term's index in a list of terms, and `b` is the kernel's `Builder`.
"""
