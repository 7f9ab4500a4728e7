"""The recipes' own commands, with a tiny model over the double. `serve` stops short of starting vLLM."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doubles import nxdi
from tests.reference.models import tiny_llama
from tests.vllm.fakes import MODULES, write_packages

yaml = pytest.importorskip("yaml")
pytest.importorskip("torch")

EXAMPLES = Path(__file__).parent.parent / "examples"


def entry_point(dockerfile):
    return json.loads(re.search("^ENTRYPOINT (.*)", (EXAMPLES / dockerfile).read_text(), re.MULTILINE)[1])


@pytest.fixture
def run(tmp_path, bucket):
    """Runs a recipe's command with our names in place of its own, and gives the JSON that it prints."""
    source = tiny_llama(tmp_path / "source", max_position_embeddings=2048)
    names = dict.fromkeys(["meta-llama/Meta-Llama-3-8B-Instruct", "$MODEL"], source)
    names |= dict.fromkeys(["/model", "/opt/ml/model"], tmp_path / "model")
    packages = {"vllm": "__version__ = '0.11.0'", "vllm_neuron": "__version__ = '0.2.0'"}
    site = write_packages(tmp_path / "site", dict.fromkeys(MODULES.get("0.11", ()), "") | packages)
    variables = os.environ | nxdi.environment()
    variables["PYTHONPATH"] += f"{os.pathsep}{site}"

    def run(command):
        program, verb, *words = (str(names.get(word, word)).replace("s3://my-bucket", bucket) for word in command)
        assert program == "neuron-prep"
        extra = ["--json", "--dry-run"] if verb == "serve" else ["--json"]
        command = [sys.executable, "-m", "neuron_loader", verb, *extra, *words]
        return json.loads(subprocess.check_output(command, env=variables))

    return run


def test_the_deployment_serves_what_the_job_prepares(run):
    resources = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    job, deployment = (resource["spec"]["template"]["spec"]["containers"][0] for resource in resources)
    prepared = run(job["command"] + job["args"])
    assert prepared["compiled"] and prepared["path"] in run(deployment["command"])["command"]


def test_the_baked_folder_is_served_and_sagemaker_would_serve_it_too(run):
    baking = re.search("^ +(neuron-prep .*)", (EXAMPLES / "baked.Dockerfile").read_text(), re.MULTILINE)[1]
    folder = run(shlex.split(baking))["path"]
    assert folder in run(entry_point("baked.Dockerfile"))["command"]
    command = run(shlex.split(entry_point("sagemaker/Dockerfile")[-1])[1:])["command"]
    assert folder in command and command[command.index("--port") + 1] == "8080"


def test_sagemaker_takes_the_model_s_description():
    from botocore import session, validate

    operation = session.get_session().get_service_model("sagemaker").operation_model("CreateModel")
    description = json.loads((EXAMPLES / "sagemaker/model.json").read_text())
    assert not validate.ParamValidator().validate(description, operation.input_shape).generate_report()
