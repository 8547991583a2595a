import json
import os
import subprocess
import sys

import hub_stand_in
import torch
from torch.testing import assert_close

PUSH = """
import tiny, torch
from lhts_hf import LHTSForCausalLM
tiny.base().push_to_hub("me/base")
tiny.tokenizer().push_to_hub("me/base")
found = {}
pushing = {"push_to_hub": True, "hub_model_id": "me/full", "save_strategy": "steps", "save_steps": 1}
for name, start in (("adapter", "me/base"), ("full", "me/base"), ("unnamed", tiny.base())):
    peft, hub = (None, pushing) if name == "full" else (tiny.lora(), {})
    trainer = tiny.trainer(name, start, parts={"peft_config": peft, "processing_class": tiny.tokenizer()}, **hub)
    trainer.train()
    if hub:
        trainer.push_to_hub()
    else:
        trainer.model.push_to_hub(f"me/{name}")
        tiny.tokenizer().push_to_hub(f"me/{name}")
    found[name] = tiny.logits(trainer.model.eval())
torch.save(found, "pushed.pt")
"""
LOAD = """
import sys, torch
sys.modules["lhts_hf"] = None
from transformers import pipeline
found = {}
for name in ("adapter", "full", "unnamed"):
    generate = pipeline("text-generation", f"me/{name}", trust_remote_code=True)
    (output,) = generate("ab", long_horizon_temperature=0.6, num_particles=2, max_new_tokens=2)
    assert output["generated_text"].startswith("ab")
    found[name] = generate.model(torch.tensor([[5, 6, 7]]), long_horizon_temperature=0.6).logits[0].detach()
torch.save(found, "loaded.pt")
"""


def test_pushed_models_load_by_id_with_an_empty_cache_and_without_the_package(tmp_path):
    with hub_stand_in.serve() as hub:
        for home, program in (("first", PUSH), ("second", LOAD)):
            settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / home)}
            settings |= {"HF_TOKEN": "dummy", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
            environment = {**os.environ, **settings, "HF_HUB_DISABLE_TELEMETRY": "1"}
            result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
            assert result.returncode == 0, result.stderr.decode()[-4000:]
    assert_close(torch.load(tmp_path / "loaded.pt"), torch.load(tmp_path / "pushed.pt"))
    pinned = json.loads(hub.repos["me/adapter"]["config.json"])["base_model_revision"]
    assert pinned == hub_stand_in.commit_of(hub.repos["me/base"])
    assert all("modeling.py" in files for repo, files in hub.commits if repo == "me/full")
