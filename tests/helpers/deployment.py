"""What the files in deploy/ say, read as the tools that they are for would read them."""

import re
import shlex

import yaml
from support import ROOT

DEPLOY = ROOT / "deploy"


def image_steps(target):
    """The Dockerfile's instructions for a stage, with those of the stages that it builds on."""
    stages, text = {}, (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if word == "FROM":
            parent, _, name = rest.split()
            steps = stages[name] = list(stages.get(parent, []))
        else:
            steps.append((word, rest))
    return stages[target]


def image_environment(image):
    steps = image_steps(image.removeprefix("ireefleet:"))
    return dict(rest.split("=", 1) for word, rest in steps if word == "ENV")


def compose_services(variables):
    def value(match):
        return variables[match[1]] if match[2] == "?" else variables.get(match[1], match[3])

    text = re.sub(r"\$\{(\w+):([?-])([^}]*)\}", value, (DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def manifests():
    return {
        each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    }


def container_environment(container, secret):
    stated = {
        each["name"]: each.get("value") or secret[each["valueFrom"]["secretKeyRef"]["key"]]
        for each in container["env"]
    }
    return image_environment(container["image"]) | stated


def unit(name, variables):
    """A systemd unit's command, and the environment that it sets itself."""
    text = (DEPLOY / "systemd" / f"ireefleet-{name}.service").read_text()
    command = re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1]
    command = re.sub(r"\$\{(\w+)\}", lambda match: variables[match[1]], command)
    return shlex.split(command), dict(re.findall(r"^Environment=(\w+)=(.*)", text, re.MULTILINE))
