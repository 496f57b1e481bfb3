"""One life of a cluster's node, in a process and a session of its own. `node.py` starts it anew."""

import logging

from ireefleet.base.processes import ProcessContext, run_as_session
from ireefleet.executors.ray.access import explain_refusal, is_token_refused, why_unreachable
from ireefleet.executors.ray.startup import (
    detect_faults_quickly,
    require_ray_alive,
    start_node,
    stop_in_order,
)

log = logging.getLogger("ireefleet.node")

REFUSED = 2


def live(session: ProcessContext) -> int:
    join, said, leaving = session.given["join"], "", session.leaving
    while join and (reason := why_unreachable(join)):
        if reason != said:
            said = reason
            log.warning("waiting for the head", extra={"reason": said})
        if leaving.wait(1):
            return 0
    detect_faults_quickly()
    try:
        ports = session.given.pop("ports")
        node = start_node(session.folder, ports=ports and range(*ports), **session.given)
    except Exception as error:
        log.error("%s", explain_refusal(join, error) if join else f"Ray does not start: {error}")
        return REFUSED if not join or is_token_refused(error) else 1
    log.info("node is up", extra={"head": node.gcs_address})
    while not leaving.wait(0.5):
        require_ray_alive(is_head=not join)
    stop_in_order()
    return 0


if __name__ == "__main__":
    run_as_session(live)
