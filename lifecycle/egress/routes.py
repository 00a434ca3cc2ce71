"""E2B's secret routes, and our own for approvals and the audit log."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from lifecycle.egress.approvals import Answer, Approval, Approvals
from lifecycle.egress.audit import AuditLog
from lifecycle.egress.secrets import Secrets, StoredSecret

_SANDBOX = r"^[a-z0-9-]{1,64}$"

NextToken = Annotated[str | None, Query(alias="nextToken", max_length=200)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class SecretUpdate(_Body):
    value: str
    metadata: dict[str, str] | None = None


class NewSecret(SecretUpdate):
    name: str
    randomized: bool = Field(False, alias="randomizedPlaceholder")


class Verdict(_Body):
    decision: Answer


def secret_routes(secrets: Secrets) -> APIRouter:
    router = APIRouter(tags=["secrets"])

    @router.post("/secrets", status_code=201)
    def create_secret(body: NewSecret) -> dict[str, Any]:
        return _secret(secrets.create(body.name, body.value, body.metadata or {}, body.randomized))

    @router.get("/secrets")
    def list_secrets(
        response: Response, limit: Annotated[int, Query(ge=1, le=1000)] = 100, token: NextToken = None
    ) -> list[dict[str, Any]]:
        page, token = secrets.list(token or "", limit)
        if token:
            response.headers["X-Next-Token"] = token
        return [_secret(secret) for secret in page]

    @router.get("/secrets/{secret}")
    def get_secret(
        secret: str, placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True
    ) -> dict[str, Any]:
        return _secret(secrets.get(secret), placeholder=placeholder)

    @router.post("/secrets/{secret}")
    def update_secret(secret: str, body: SecretUpdate) -> dict[str, Any]:
        return _secret(secrets.update(secret, body.value, body.metadata), placeholder=False)

    @router.delete("/secrets/{secret}", status_code=204)
    def delete_secret(secret: str) -> None:
        secrets.delete(secret)

    return router


def decision_routes(approvals: Approvals, audit: AuditLog) -> APIRouter:
    router = APIRouter(tags=["egress"])

    @router.get("/approvals")
    async def list_approvals(
        sandbox: Annotated[str | None, Query(alias="sandboxID", pattern=_SANDBOX)] = None,
    ) -> list[dict[str, Any]]:
        """The requests that wait for a person, oldest first."""
        return [_approval(approval) for approval in await approvals.waiting(sandbox)]

    @router.post("/approvals/{approval}")
    async def answer_approval(approval: str, body: Verdict) -> dict[str, Any]:
        """Allows a request once, allows its like for the sandbox's life, or denies it."""
        answered = await approvals.answer(approval, body.decision)
        person = {"kind": "approval", "decision": body.decision, "rule": answered.rule, "host": answered.host}
        audit.add(answered.sandbox, {**person, "action": "deny" if body.decision == "deny" else "allow"})
        return _approval(answered)

    @router.get("/sandboxes/{sandbox}/audit")
    async def read_audit(
        sandbox: Annotated[str, Path(pattern=_SANDBOX)],
        response: Response,
        action: Literal["allow", "ask", "deny"] | None = None,
        limit: Annotated[int, Query(ge=1, le=10000)] = 1000,
        token: NextToken = None,
    ) -> list[dict[str, Any]]:
        """The gateway's decisions, oldest first. They outlive the sandbox."""
        page, token = await audit.read(sandbox, token, limit, action)
        if token:
            response.headers["X-Next-Token"] = token
        return page

    return router


def _secret(secret: StoredSecret, *, placeholder: bool = True) -> dict[str, Any]:
    return {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
        "randomizedPlaceholder": secret.randomized is not None,
        **({"placeholder": f"${{e2b.secrets.{secret.reference}}}"} if placeholder else {}),
    }


def _approval(approval: Approval) -> dict[str, Any]:
    return {
        "approvalID": approval.id,
        "sandboxID": approval.sandbox,
        "askedAt": approval.asked_at,
        **approval.model_dump(include={"rule", "reason", "host", "port", "method", "target"}),
    }
