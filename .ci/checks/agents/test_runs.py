"""Each program under `lattice run`: in every kind of trouble, and what it reports."""

import json
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness import eventually

from .account import KEYS, write_file
from .scripted_model import RESET_TIME, TOKENS_IN, TOKENS_OUT, Say, ScriptedModel, Use
from .user import APPROVE, DONE, EDIT_FLAGS, TASK, UNATTENDED, User, finish, greet, is_review


def trouble_after_an_edit(conversation, trouble):
    return conversation.in_turn(conversation.write("half.txt", "x"), conversation.refusal(trouble))


def test_at_a_limit_it_rests_until_the_time_that_it_names(user, model, tmp_path, make):
    model.script = lambda conversation: trouble_after_an_edit(conversation, "limit")
    board = Path(user.environment["TMPDIR"], "board.json")
    look = f"{user.lattice} board --json > {board}; echo VERDICT: done"
    write_file(tmp_path / "spare.sh", look)
    user.run_plan(f"--agent {make} --agent 'spare=sh {tmp_path}/spare.sh'")

    (rest,) = json.loads(board.read_text())["resting"]
    until = time.time() + (22 * 60 + 54) * 60 if make == "gemini" else RESET_TIME
    assert rest["agent"] == make
    assert rest["until"] / 1000 == pytest.approx(until, abs=600)
    assert re.search("limit|quota", rest["why"])
    assert user.landed_files() == ["half.txt"]
    assert len(model.conversations) == 2


def test_after_a_500_it_goes_on_from_its_work_at_no_round(user, model, make):
    def script(conversation):
        if "it exited with" in user.log():
            return greet(conversation)
        return trouble_after_an_edit(conversation, "500")

    model.script = script
    user.run_plan(f"--agent {make}")

    assert user.landed_files() == ["half.txt", "hello.txt"]
    assert user.standing() == ("done", 0)


def test_a_time_with_no_network_costs_no_round(tmp_path, make):
    """Codex would wait for ever, so Lattice has to stop it."""
    with ScriptedModel(greet) as model:
        user = User(tmp_path, model.url)
        with user.start_run(f"--agent {make}") as run:
            try:
                eventually(lambda: re.search("it (exited with|was stopped)", user.log()), 100)
                model.listen()
                output = finish(run)
            finally:
                run.terminate()

    assert re.search("Connection refused|waiting for network|fetch failed", output), output
    assert user.landed_files() == ["hello.txt"]
    assert user.standing() == ("done", 0)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("login", "expired|invalid authentication"),
        ("credit", "balance is too low|Quota exceeded|credits are depleted"),
        ("key", "/login|OPENAI_API_KEY|GEMINI_API_KEY"),
    ],
    ids=["login", "credit", "key"],
)
def test_with_no_login_credit_or_key_the_run_stops_and_quotes_it(user, model, make, trouble, words):
    model.script = lambda conversation: trouble_after_an_edit(conversation, trouble)
    if trouble == "key":
        del user.environment[KEYS[make]]
    output = user.run_plan(f"--agent {make}", code=1)

    assert re.search(words, output.rpartition("lattice: ")[2]), output
    assert not user.landed()
    assert user.standing() == ("ready", 0)
    assert user.log().count("it exited with") == 1


def interrupt_agent(user):
    """Send Ctrl-C's signal to whatever this user's run has started for a thread."""
    marks = (f"HOME={user.account.home}\0".encode(), b"LATTICE_THREAD=")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if all(mark in (process / "environ").read_bytes() for mark in marks):
                os.kill(int(process.name), signal.SIGINT)


def test_a_full_context_silence_or_an_abort_is_a_failed_round(user, model, make):
    def script(conversation):
        if not conversation.results:
            return conversation.write("half.txt", "x")
        if "The task: Overflow" in conversation.text:
            return conversation.refusal("context")
        if "The task: Abort" in conversation.text:
            interrupt_agent(user)
            return conversation.shell("mv half.txt more.txt")
        return Say("")

    model.script = script
    write_file(user.project / "TASKS.md", "- [ ] Overflow\n- [ ] Hush\n- [ ] Abort\n")
    user.commit()
    output = user.run_plan(f"--agent {make}", code=6)

    assert re.search("too long|ran out of room|exceeds the maximum", output), output
    assert [user.standing(number) for number in (1, 2, 3)] == [("parked", 1)] * 3
    assert not user.landed()


def test_a_run_falls_back_to_another_make_and_adds_up_what_they_report(user, model):
    def script(conversation):
        if conversation.make == "claude":
            return trouble_after_an_edit(conversation, "limit")
        return APPROVE if is_review(conversation) else greet(conversation)

    model.script = script
    output = user.run_plan("--agent claude --agent codex --reviewer gemini --budget 20")

    makes = [conversation.make for conversation in model.conversations]
    assert makes == ["claude", "claude", "codex", "codex", "gemini"]
    assert user.landed_files() == ["half.txt", "hello.txt"]
    (dollars,) = map(float, re.findall(r'"total_cost_usd":([\d.]+)', user.log()))
    tokens = 4 * (TOKENS_IN + TOKENS_OUT)  # One of the five requests was refused.
    assert user.ask_lattice("board --plan TASKS.md")["cost"] == {
        "tokens": tokens,
        "dollars": pytest.approx(dollars),
        "unpriced": 2,
    }
    assert dollars > 0.01
    assert f"${dollars:.2f}" in output, output


def test_the_tokens_of_claudes_subagents_are_counted(user, model):
    def script(conversation):
        if TASK not in conversation.text:
            return Say("There are two.")
        errand = {"description": "Count", "prompt": "Count the files.", "run_in_background": False}
        hello = conversation.write("hello.txt", "Hello")
        return conversation.in_turn(Use("Agent", errand), hello, DONE)

    model.script = script
    user.run_plan("--agent claude")

    assert "There are two." in model.conversations[-1].results[0]
    tokens = user.ask_lattice("board --plan TASKS.md")["cost"]["tokens"]
    assert tokens == len(model.conversations) * (TOKENS_IN + TOKENS_OUT)


def test_a_background_task_of_claudes_cannot_replace_its_verdict(user, model):
    """When such a task ends, Claude wakes the model, and gives its answer as a second result."""

    def script(conversation):
        if DONE.text in conversation.text:
            return Say("The job has ended.")
        if TASK not in conversation.text:
            with suppress(TimeoutError):  # In the foreground, the verdict waits for this.
                eventually(lambda: "Wrote hello.txt." in user.log(), 2)
            return Say("There are two.")
        errand = {"description": "Count", "prompt": "Count the files.", "run_in_background": True}
        hello = conversation.write("hello.txt", "Hello")
        return conversation.in_turn(hello, Use("Agent", errand), DONE)

    model.script = script
    user.run_plan("--agent claude")

    assert user.landed_files() == ["hello.txt"]
    assert not [each for each in model.conversations if DONE.text in each.text]


def test_a_command_as_typed_is_told_of_its_missing_right_to_edit(user, model, make):
    """Each program then exits 0, and this model even claims success."""
    model.script = greet
    output = user.run_plan(f"-- {UNATTENDED[make]}", code=6)

    assert EDIT_FLAGS[make] in output
    assert model.conversations[-1].results
    assert not user.landed()
    assert TASK in model.conversations[0].text.replace("\\@", "@")


@pytest.mark.parametrize("hooks", ["plugin", "claude", "gemini"])
def test_hooks_guard_a_strict_workers_command_and_say_nothing_else(user, model, server, hooks):
    """Only the worker may finish the task, so no hook may tell the agent to call `done`.

    Codex is left out: it trusts a project's hooks by their path, and so runs none in a slot.
    """

    def script(conversation):
        if not conversation.results:
            user.shell(f"{user.lattice} reserve src --as lead")
        theirs = conversation.write("src/new.py", "mine")
        return conversation.in_turn(theirs, conversation.write("hello.txt", "Hi"), DONE)

    model.script = script
    make = user.add_hooks(hooks, server)
    user.account.trust(make, user.account.slots)
    user.environment.pop("LATTICE_URL", None)  # The run has a server of its own.
    user.commit()  # A slot has only what is committed.
    user.run_plan(f"--agent {make}")

    _, after_denial, after_edit = model.conversations  # A reminder at the stop would add one.
    assert "src is reserved by lead" in after_denial.results[0]
    assert not re.search(r"Lattice agent|Held until|`done` or|lattice done", after_edit.text)
    assert user.landed_files() == ["hello.txt"]
    assert server.call("GET /agents")["agents"] == []
