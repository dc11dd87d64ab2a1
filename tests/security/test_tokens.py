"""Tokens as identity providers really issue them."""

import time

import pytest

from tests.security.test_authentication import SHARED, daemon_with, token

ZITADEL_ROLES = "urn:zitadel:iam:org:project:roles"


def mapping(**claims):
    return daemon_with({"jwt": {**SHARED["jwt"], "claims": claims}})


@pytest.mark.parametrize(
    ("field", "claim"), [("workspace", "org_id"), ("workspace", "workspace"), ("agents", "app.agents")]
)
@pytest.mark.parametrize("others", [{}, {"app": {"agents": None}}, {"app": "text"}], ids=str)
async def test_a_token_that_lacks_a_mapped_claim_is_refused(field, claim, others):
    response = await mapping(**{field: claim})(token(**others))
    assert (response.status_code, response.json()) == (401, f"The token lacks the claim '{claim}'.")


async def test_claims_that_are_not_mapped_keep_their_defaults():
    me = (await mapping(roles="groups")(token())).json()
    assert (me["workspace"], me["roles"], me["agents"], me["can_approve"]) == ("default", [], None, True)


async def test_a_token_that_lacks_a_mapped_can_approve_may_not_approve():
    assert (await mapping(can_approve="approver")(token())).json()["can_approve"] is False


@pytest.mark.parametrize(
    ("names", "claims", "expected"),
    [
        ({"workspace": "org_id"}, {"org_id": 4711}, {"workspace": "4711"}),
        ({}, {"sub": 42, "roles": [7, "admin"]}, {"user": "42", "roles": ["7", "admin"]}),
        ({"roles": ZITADEL_ROLES}, {ZITADEL_ROLES: {"finance": {"1": "shop.example"}}}, {"roles": ["finance"]}),
        ({}, {"roles": {"admin": False, "finance": True}}, {"roles": ["finance"]}),
        ({"workspace": "https://a.example/app.org"}, {"https://a.example/app": {"org": "x"}}, {"workspace": "x"}),
        ({"agents": "may_use"}, {"may_use": []}, {"agents": []}),
    ],
)
async def test_claims_are_read_in_each_providers_shape(names, claims, expected):
    me = (await mapping(**names)(token(**claims))).json()
    assert {field: me[field] for field in expected} == expected


@pytest.mark.parametrize("value", [True, "", {"id": 1}])
async def test_a_claim_of_another_shape_is_named(value):
    response = await mapping(workspace="org")(token(org=value))
    assert (response.status_code, "'org'" in response.json()) == (401, True)


async def test_a_token_from_a_fast_clock_is_accepted_and_an_expired_one_is_not():
    ask, now = mapping(), time.time()
    tried = [token(nbf=now + 2, iat=now + 2), token(nbf=now + 300), token(exp=now - 2)]
    assert [(await ask(each)).status_code for each in tried] == [200, 401, 401]
