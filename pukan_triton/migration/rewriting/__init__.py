"""From one call of a foreign layer to a program that does the same on our kernels. It is slow to import.

`recording` turns the call into a `graph` of torch operations, while `observing` and `state` note the Python state that
it depends on. `recognising` finds the bases in the graph, if need be after `loops` has rolled it up. `contractions`
finds the sums over them, `branches` adds what else a kernel can take, `slices` tidies up, and `planning` puts the
result together. The program calls `runtime`, unless one of the `objections` holds. `reading` takes the same graph apart
for `convert`.
"""
