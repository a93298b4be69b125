"""Finding a call by its id, with `id` and `ledger list`."""

from pathlib import Path

import pytest

import otel_callreceipt as cr


@pytest.mark.parametrize("ledger", ["", "typo.sqlite3"])
def test_id_never_makes_a_key_of_its_own(cli, monkeypatch, ledger):
    monkeypatch.setenv("CALLRECEIPT_LEDGER", ledger)
    result = cli("id", "CA1234")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no such file" in result.stderr and "CALLRECEIPT_SECRET" in result.stderr
    assert not list(Path().rglob("*.sqlite3"))


def test_id_gives_the_agents_pseudonym_and_refuses_an_empty_id(cli):
    assert cli("id", "CA1234").returncode == 2
    pseudonym = cr.call("CA1234").id
    assert cli("id", "CA1234").stdout.strip() == pseudonym
    assert cli("id", "").returncode == 2


def test_ledger_list_takes_a_call_as_replay_does(cli):
    @cr.effect("sms", rejects=())
    def text():
        raise TimeoutError

    with cr.call("CA1234") as call, pytest.raises(TimeoutError):
        text()
    for name in ("CA1234", call.id, call.id[:6]):
        assert call.id in cli("ledger", "list", "--call", name).stdout
    assert "No unsettled operations of that call" in cli("ledger", "list", "--call", "CA9").stderr
