import inspect

import pytest

import rocm_accel
from rocm_accel import registry
from rocm_accel.routing import router


def state(host="transformers"):
    return rocm_accel.report().to_dict()["hosts"][host]["state"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1", True),
        (" TRUE ", True),
        ('"yes"', True),
        ("' On '\r", True),
        ("0", False),
        ("No", False),
        ("", False),
    ],
)
def test_switches(monkeypatch, text, value):
    monkeypatch.setenv("ROCM_ACCEL_ANYWHERE", text)
    rocm_accel.enable()
    assert router.settings().anywhere is value


def test_arguments_win_over_variables(monkeypatch):
    for name, value in {
        "STRICT": "1",
        "ROPE": "torch",
        "ATTENTION": '"AOTriton, torch"',
        "HOSTS": "apex",
    }.items():
        monkeypatch.setenv(f"ROCM_ACCEL_{name}", value)
    rocm_accel.enable(strict=False, rope="triton")
    named = {"rope": ("triton",), "attention": ("aotriton", "torch")}
    assert router.settings()[:5] == (False, False, named, ("apex",), None)
    assert state() == "off"
    rocm_accel.enable("transformers")
    assert state() != "off"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (
            {"hosts": ["jax"]},
            {},
            "hosts: unknown name 'jax'; the choices are "
            "transformers, peft, transformer_engine, apex, megatron",
        ),
        ({"hosts": True}, {}, "hosts: unknown name 'true'"),
        ({"rope": "triton,flash"}, {}, "rope: unknown name 'flash'; the choices are .*triton"),
        ({"attention": "host,torch"}, {}, "can only come last"),
        ({"strict": "maybe"}, {}, "strict='maybe' is not a switch"),
        ({}, {"ROCM_ACCEL": "2"}, "ROCM_ACCEL='2' is not a switch: use 1/0"),
        ({}, {"ROCM_ACCEL_NORM": "aotriton"}, "ROCM_ACCEL_NORM: unknown name 'aotriton'"),
        ({}, {"ROCM_ACCEL_REPORT": "."}, "ROCM_ACCEL_REPORT='.' is a folder"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(monkeypatch, arguments, variables, message):
    rocm_accel.enable(anywhere=True)
    before = router.settings(), state()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        rocm_accel.enable(**arguments)
    assert (router.settings(), state()) == before


@pytest.mark.parametrize("op", registry.all_ops())
def test_enable_names_and_describes_every_op(op):
    assert op in inspect.signature(rocm_accel.enable).parameters
    assert f" {op}: " in rocm_accel.enable.__doc__
    rocm_accel.enable(hosts=[], **{op: "host"})
    assert router.settings().named == {op: ("host",)}


def test_an_unknown_op_is_a_type_error():
    with pytest.raises(TypeError, match="no argument 'lose'"):
        rocm_accel.enable(lose="host")


def test_the_master_switch_overrules_enable(monkeypatch):
    monkeypatch.setenv("ROCM_ACCEL", "off")
    host = rocm_accel.enable().to_dict()["hosts"]["transformers"]
    assert (host["state"], host["reason"]) == ("off", "ROCM_ACCEL is off")
