"""Who is asking, and what their role allows."""

from dataclasses import dataclass

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet_jobs.base.errors import (
    ForbiddenError,
)
from ireefleet_jobs.results.administration import (
    Role,
    User,
)


@dataclass
class Access:
    store: Store
    settings: Settings
    user: User
    is_embedded: bool

    def _require(self, role: Role) -> None:
        if not self.user.role.covers(role):
            raise ForbiddenError(
                f"That needs the role {role}, and this token has {self.user.role}. Ask an admin."
            )

    def _require_owner(self, what: str, owner: str) -> None:
        if owner != self.user.name and self.user.role is not Role.ADMIN:
            raise ForbiddenError(f"{what} belongs to {owner}. Ask them, or an admin.")

    def _require_priority(self, priority: int) -> None:
        if (cap := self.user.max_priority) is not None and priority > cap:
            raise ForbiddenError(
                f"The job, or a program in it, has priority {priority:,}, and this token may ask "
                f"for {cap:,} at most. Lower all of it with --priority, or ask an admin."
            )
