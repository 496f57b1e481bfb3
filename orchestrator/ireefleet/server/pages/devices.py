"""The devices, and tending them."""

from fastapi import APIRouter, Request, Response

from ireefleet.server.api.common import Caller
from ireefleet.server.browsers import go_to, show
from ireefleet.server.pages.common import PROVEN
from ireefleet_jobs.devices.health import DeviceAction

router = APIRouter(prefix="/devices")


@router.get("")
def devices(request: Request, service: Caller) -> Response:
    nodes = {node.name: node for node in service.nodes()}
    return show(request, "devices", is_live=True, devices=service.devices(), nodes=nodes)


@router.post("/{action}", dependencies=PROVEN)
def tend(service: Caller, action: DeviceAction, id: str) -> Response:
    service.tend_devices(action, [id])
    return go_to("/devices")
