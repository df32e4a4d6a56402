"""Keeping a requeued job away from a node that failed it, without leaving the job nowhere to run.

SLURM accepts any list of excluded nodes, and a job that then fits nowhere waits for ever. So a node is excluded only
if another one can take its place: the job has run on its present nodes, and so can run on those with one exchanged.
"""

from dtrain.cluster import scheduler
from dtrain.cluster.scheduler import Node


def excluded_nodes(fields: dict[str, str], faulty: str) -> list[str] | None:
    """The nodes that a job should avoid from here on, or None if it cannot do without the node `faulty`.

    Args:
        fields: What `scheduler.job_fields` says of the job while it still runs.
        faulty: The name of one of its nodes.
    """
    in_use = scheduler.node_names(fields.get("NodeList"))
    excluded = scheduler.node_names(fields.get("ExcNodeList"))
    if faulty not in in_use or faulty in scheduler.node_names(fields.get("ReqNodeList")):
        return None
    if "Reservation" in fields or fields.get("Contiguous") == "1":  # a like node need not do for such a job
        return None

    nodes = scheduler.working_nodes(fields.get("Partition", ""))
    if faulty not in nodes:  # SLURM has taken it out of service, and needs no telling
        return None
    needs_features = fields.get("Features", "(null)") != "(null)"
    for name, spare in nodes.items():
        if name not in in_use and name not in excluded and _can_replace(spare, nodes[faulty], needs_features):
            return [*excluded, faulty]
    return None


def _can_replace(spare: Node, faulty: Node, needs_features: bool) -> bool:
    if needs_features and not spare.features >= faulty.features:
        return False
    return spare.gres == faulty.gres and spare.cpus >= faulty.cpus and spare.memory >= faulty.memory
