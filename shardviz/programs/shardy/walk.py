"""Follows values through a snapshot: into each call, loop, branch and `shard_map`."""

from collections.abc import Sequence
from dataclasses import replace

from shardviz.axes.model.subaxes import ways
from shardviz.programs.records import Line
from shardviz.programs.shardy.ledger import Flow, Ledger
from shardviz.programs.shardy.loops import KEEPS_VALUE, invariants, trip_count
from shardviz.programs.shardy.op_rules import Ends, hands_on, op_name, plain_rule, stacked_problem
from shardviz.programs.shardy.pricing import EXPLICIT, price_groups
from shardviz.programs.shardy.reshards import collective
from shardviz.programs.shardy.sites import Context, Site, Sources, module_of, phase_of
from shardviz.programs.shardy.snapshot import TRANSFERS, Block, Node, Snapshot, Tensor
from shardviz.programs.shardy.tensors import Tensors

Flows = dict[int, Flow]  # by value, in one call of one function

# After these, a tensor is still called by its argument's name.
_VIEWS = {"convert", "transpose", "reshape", "slice", "dynamic_slice", "broadcast_in_dim"}
# JAX also writes a constraint after every op on Explicit axes, under that op's name.
_REQUESTS = {"", "sharding_constraint", "reshard", "device_put"}
# Elementwise ops get a rule too, but theirs leaves XLA no choice.
_RULED_BY_US = {"chlo.ragged_dot", "chlo.top_k"}


class Walk:
    """`run` fills the ledger. Callees are shared, so each is walked once for each call."""

    def __init__(self, snapshot: Snapshot, tensors: Tensors, sources: Sources) -> None:
        self.ledger = Ledger(tensors)
        self.supplied: set[str] = set()  # the ops that follow a rule of ours
        self._snapshot, self._tensors, self._sources = snapshot, tensors, sources
        self._handlers = {
            **dict.fromkeys(TRANSFERS, self._reshard),
            **dict.fromkeys(EXPLICIT, self._explicit),
            "func.call": self._call,
            "sdy.manual_computation": self._shard_map,
            "stablehlo.case": self._conditional,
            "stablehlo.if": self._conditional,
            "stablehlo.while": self._loop,
        }

    def run(self) -> None:
        snapshot, context = self._snapshot, Context()
        main = snapshot.functions[snapshot.entry]
        inputs = []
        for name, tensor in zip(snapshot.argument_names, self._of(main.arguments), strict=True):
            site = Site(None, "argument", Line(argument=name))
            site = self.ledger.add_op(site, context, [], (tensor,), plain_rule([], [tensor]))
            inputs.append(Flow(tensor, site, name))
        outputs = self._block(main, inputs, {}, context)
        returned = self._of(main.nodes[-1].operands)
        for name, flow, tensor in zip(snapshot.result_names, outputs, returned, strict=True):
            where = replace(flow.site.where, argument=flow.site.where.argument or name)
            site = flow.site._replace(name="result", where=where, requested=False)
            self._hand_over(site, context, flow, tensor, name.removeprefix("result"))

    def _of(self, values: Sequence[int]) -> Ends:
        return tuple(self._snapshot.tensors[value] for value in values)

    def _annotated(self, node: Node) -> Ends:
        """The results as they were annotated, which may not be how the op runs."""
        pairs = zip(self._of(node.results), node.given or (), strict=False)
        return tuple(Tensor(one.shape, one.element, layout) for one, layout in pairs)

    def _block(
        self, block: Block, inputs: list[Flow], flows: Flows, context: Context
    ) -> list[Flow]:
        flows.update(zip(block.arguments, inputs, strict=True))
        for node in block.nodes[:-1]:
            handle = self._handlers.get(node.name, self._op)
            made = handle(node, [flows[value] for value in node.operands], flows, context)
            flows.update(zip(node.results, made, strict=True))
        return [flows[value] for value in block.nodes[-1].operands]

    def _site(self, node: Node, name: str, inputs: list[Flow], context: Context) -> Site:
        own, anyones = self._sources.lines(node.place.frames)
        nearest = next((flow.site.where for flow in inputs if flow.site.where != Line()), Line())
        scope = context.scope_of(node.place)
        phase = phase_of(scope, any(flow.late for flow in inputs))
        return Site(
            None, name, own or context.caller or anyones or nearest, phase, module_of(scope)
        )

    def _made(self, site: Site, inputs: list[Flow], results: Ends) -> list[Flow]:
        late = site.phase != "forward"
        literal = all(flow.literal for flow in inputs)
        return [Flow(tensor, site, literal=literal, late=late) for tensor in results]

    def _op(self, node: Node, inputs: list[Flow], flows: Flows, context: Context) -> list[Flow]:
        name, results, rules = op_name(node), self._annotated(node), self.ledger.rules
        site, rule = self._site(node, name, inputs, context), node.details.get("rule")
        if name == "constant" and not results[0].shape:
            return [Flow(results[0], site, constant=node.details.get("constant"), literal=True)]
        if hands_on(node) and [f.tensor.shape for f in inputs] == [r.shape for r in results]:
            return self._cross_all(
                site, context, inputs, self._of(node.operands), "operand", results
            )
        if not inputs and "target" not in node.details:
            rule = plain_rule([], results)
        site = self.ledger.add_op(site, context, inputs, results, rule)
        ends = self._of(node.operands + node.results)
        if note := rules.why_not_costed(node, ends):
            self._not_costed(site, context, ends, note)
        if node.name in _RULED_BY_US and any(map(self._tensors.is_split, ends)):
            self.supplied.add(name)
        if name == "reshape" and rule:
            for parts, axes in rules.uneven_heads(rule, inputs[0].tensor, results[0]):
                self.ledger.add_uneven_split(site.where, parts, axes)
        made = self._made(site, inputs, results)
        if name in _VIEWS and inputs:
            constant = inputs[0].constant if node.name in KEEPS_VALUE else None
            made[0] = made[0]._replace(name=inputs[0].name, constant=constant)
        histories = {flow.history for flow in inputs if not flow.literal}
        if len(histories) == 1 and any(histories) and rule and rules.is_elementwise(rule):
            made[0] = made[0]._replace(history=histories.pop())
        return made

    def _not_costed(self, site: Site, context: Context, ends: Ends, note: str) -> None:
        first, last = (ends[0], ends[-1]) if ends else (Tensor((), ""),) * 2
        before, after = self._tensors.text(first), self._tensors.text(last)
        record = collective(None, site, context, first, before=before, after=after, note=note)
        self.ledger.add_collective(record, context)

    def _explicit(
        self, node: Node, inputs: list[Flow], flows: Flows, context: Context
    ) -> list[Flow]:
        name = node.place.scope.rpartition("/")[2].removesuffix("_invariant") or op_name(node)
        site = self._site(node, name, inputs, context)._replace(requested=True)
        results, operands = self._annotated(node), self._of(node.operands)
        tensors, price, problem = self._tensors, None, None
        if "groups" in node.details:
            size = sum(map(tensors.tile_bytes, operands))
            price = price_groups(tensors.mesh, EXPLICIT[node.name], node.details["groups"], size)
            if len(operands) == 1:
                problem = stacked_problem(tensors.mesh, price, tensors.tile(operands[0]))
        site = self.ledger.add_op(site, context, inputs, results, problem)
        note = "" if price else "Its groups are not given as lists of ranks."
        self.ledger.add_collective(
            collective(price, site, context, operands[0], note=note), context
        )
        return self._made(site, inputs, results)

    def _reshard(
        self, node: Node, inputs: list[Flow], flows: Flows, context: Context
    ) -> list[Flow]:
        ends = self._of(node.operands + node.results)
        flow = self.ledger.add_reshard(node, ends, inputs[0], context)
        if node.given is None:
            return [flow]
        primitive, (wanted,) = node.place.scope.rpartition("/")[2], self._annotated(node)
        site = self._site(node, primitive or op_name(node), inputs, context)
        if primitive not in _REQUESTS:
            is_idle = all(self._tensors.lie_alike(one, wanted) for one in (flow.tensor, *ends))
            if is_idle and flow.unblamed == 1:
                return [flow._replace(unblamed=0)]
            return [self._hand_over(site, context, flow, wanted, "result")]
        dims = zip(wanted.shape, self._tensors.sharding(wanted).dims, strict=True)
        for length, axes in list(dims)[1:-1]:  # Heads lie between the batch and the features.
            if length % ways(axes):
                self.ledger.add_uneven_split(site.where, length, axes)
        # Propagation moves a constraint onto the op before it, but the line to mend is this one.
        for reshard in flow.reshards[: -flow.unblamed]:
            if reshard.role == "result" and self._tensors.lie_alike(reshard.target, wanted):
                reshard.site = reshard.site._replace(where=site.where, requested=True)
                reshard.role = f"result, for {site.name}"
        return [self._hand_over(site._replace(requested=True), context, flow, wanted, "")]

    def _hand_over(self, site: Site, context: Context, flow: Flow, to: Tensor, role: str) -> Flow:
        """An op that only takes a tensor to another sharding."""
        site = self.ledger.add_op(site, context, [flow], (to,), plain_rule([to], [to]), role)
        return flow._replace(tensor=to, site=site, reshards=(), unblamed=0)

    def _cross_all(
        self, site: Site, context: Context, flows: list[Flow], at: Ends, role: str, beyond: Ends
    ) -> list[Flow]:
        """Take values over an edge, where they lie as `at`. It is an op for those it reshards."""
        crossed = []
        for index, (flow, here, there) in enumerate(zip(flows, at, beyond, strict=True)):
            if flow.unblamed:
                flow = self._hand_over(site, context, flow, here, f"{role} {index}")
            crossed.append(flow._replace(tensor=there))
        return crossed

    def _enter(
        self, node: Node, site: Site, inputs: list[Flow], body: Block, context: Context
    ) -> list[Flow]:
        operands, arguments = self._of(node.operands), self._of(body.arguments)
        return self._cross_all(site, context, inputs, operands, "operand", arguments)

    def _through(
        self, node: Node, site: Site, body: Block, inputs: list[Flow], flows: Flows, inner: Context
    ) -> list[Flow]:
        """Walk a body, and take what it returns out to the op's results."""
        outputs = self._block(body, inputs, flows, inner)
        returned = self._of(body.nodes[-1].operands)
        return self._cross_all(site, inner, outputs, returned, "result", self._annotated(node))

    def _call(self, node: Node, inputs: list[Flow], flows: Flows, context: Context) -> list[Flow]:
        body = self._snapshot.functions[node.details["callee"]]
        site = self._site(node, "call", inputs, context)
        caller = self._sources.lines(node.place.frames)[0] or context.caller
        inner = context._replace(scope=context.scope_of(node.place), caller=caller)
        return self._through(
            node, site, body, self._enter(node, site, inputs, body, context), {}, inner
        )

    def _shard_map(
        self, node: Node, inputs: list[Flow], flows: Flows, context: Context
    ) -> list[Flow]:
        site, (body,) = self._site(node, "shard_map", inputs, context), node.regions
        caller = self._sources.lines(node.place.frames)[0] or context.caller
        inner = context._replace(scope=context.scope_of(node.place), caller=caller, manual=True)
        entered = _afresh(self._enter(node, site, inputs, body, context))
        return _afresh(self._through(node, site, body, entered, flows, inner))

    def _loop(self, node: Node, inputs: list[Flow], flows: Flows, context: Context) -> list[Flow]:
        site, (condition, body) = self._site(node, "while", inputs, context), node.regions
        trips = trip_count(node, lambda value: flows[value].constant if value in flows else None)
        fixed = invariants(node)
        carried = [
            flow
            if index in fixed
            else Flow(flow.tensor, flow.site, late=flow.late, reshards=flow.reshards)
            for index, flow in enumerate(self._enter(node, site, inputs, body, context))
        ]
        if trips is None:
            tested = inner = context._replace(open_loops=(*context.open_loops, site.where))
        else:
            tested, inner = (context._replace(runs=context.runs * n) for n in (trips + 1, trips))
        self._block(condition, carried, flows, tested)
        outputs = self._through(node, site, body, carried, flows, inner)
        return [f if i in fixed else f._replace(constant=None) for i, f in enumerate(outputs)]

    def _conditional(
        self, node: Node, inputs: list[Flow], flows: Flows, context: Context
    ) -> list[Flow]:
        site, branches = self._site(node, "cond", inputs, context), []
        for index, body in enumerate(node.regions):
            inner = context._replace(branches=(*context.branches, (site.where, index)))
            branches.append(self._through(node, site, body, [], flows, inner))
        made = []
        for result, *choices in zip(self._annotated(node), *branches, strict=True):
            joined = self.ledger.add_op(site, context, [], (result,), plain_rule([], [result]))
            for flow in (*inputs, *choices):
                self.ledger.add_edge(flow, len(self.ledger.ops) - 1)
            made.append(Flow(result, joined, late=any(flow.late for flow in choices)))
        return made


def _afresh(flows: list[Flow]) -> list[Flow]:
    """Shardings on the two sides of a `shard_map` cannot be compared."""
    return [flow._replace(history=()) for flow in flows]
