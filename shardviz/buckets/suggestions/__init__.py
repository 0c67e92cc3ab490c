"""What would even the load. The ranks fit the candidates (`on_rank/fitting.py`); these rank them.

- `suggestion`: `Suggestion`, a fix for all the tables that it helps, and the list of them.
- `fixes`: what each fix asks of a training job, and the code that applies it.
- `search`: under a plan, sharding types and fixes tried together; `plan_suggestions` ranks those.
- `constraints`: a plan as TorchRec's `ParameterConstraints`.
"""

from shardviz.buckets.suggestions.suggestion import Suggestion, Suggestions, ranked_suggestions

__all__ = ["Suggestion", "Suggestions", "ranked_suggestions"]
