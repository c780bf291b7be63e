"""Each model type that the reader calls checked gives the calls that its class in transformers makes."""

import copy
import dataclasses
import importlib
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import settings
from transformers.masking_utils import eager_mask

from hotforge import InvalidArgumentError, Workload

TABLE = Path(__file__).parents[2] / "runtime/workload/model/types.json"
if not TABLE.exists():
    pytest.skip("a bundle has no sources", allow_module_level=True)
TYPES = json.loads(TABLE.read_text())
CLASSES = transformers.CONFIG_MAPPING
DECODERS = [name for name, entry in TYPES["text"].items() if "kv_lora_rank" not in entry["defaults"]]
TOWERS = [name for name, entry in TYPES["vision"].items() if "no_attention" not in entry.get("quirks", [])]
# Their attention code is their own, so it cannot be watched.
UNWATCHED = "falcon", "gptj"
# They run only with a depth of hidden_size / heads.
ONE_DEPTH = "glm4v_text", "olmoe", "qwen2_5_vl_text", "qwen2_vl_text"
LAYERS, LENGTH = 12, 11


def kinds(file, prefix=""):
    """Each kind of attention call: heads, KV heads, depths, the last query's keys, soft cap and sinks."""
    found = set()
    for case in json.loads(Workload.parse(file).text())["cases"]:
        if case["op"] == "attention" and case["id"].startswith(prefix):
            seen = case.get("window") or (LENGTH - 1) % case.get("chunk", LENGTH) + 1
            sizes = case["heads"], case["kv_heads"], case["depth"], case.get("v_depth", case["depth"])
            found.add((*sizes, seen, case.get("softcap", 0), case.get("sink", False)))
    return found


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def watched_calls(config):
    calls = set()

    def watch(module, q, k, v, mask, softcap=None, s_aux=None, **_):
        seen = int((mask[0, 0, -1] == 0).sum())
        calls.add((q.shape[1], k.shape[1], q.shape[3], v.shape[3], seen, softcap or 0, s_aux is not None))
        return q.new_zeros(1, LENGTH, q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register("watched", watch)
    transformers.AttentionMaskInterface.register("watched", eager_mask)
    options = {"attn_implementation": "watched", "experts_implementation": "eager"}
    if config.model_type == "llama4_text":
        model = transformers.Llama4TextModel._from_config(config, **options)
    else:
        model = transformers.AutoModel.from_config(config, **options)
    with torch.no_grad():
        model.eval()(input_ids=torch.full((1, LENGTH), 3))
    return calls


@pytest.mark.parametrize(
    ("part", "name"), [(part, name) for part in ("text", "vision") for name in TYPES[part]]
)
def test_defaults_are_those_of_the_class(part, name):
    fields = {field.name: field.default for field in dataclasses.fields(CLASSES[name])}
    shared = {key: value for key, value in TYPES[part][name].get("defaults", {}).items() if key in fields}
    assert shared == json.loads(json.dumps({key: fields[key] for key in shared}))


@pytest.mark.parametrize("name", DECODERS)
def test_a_file_may_omit_every_default(name):
    # GLM's default sizes leave the depth a fraction.
    given = {"head_dim": 128} if name in ("glm4_moe", "glm4v_moe_text") else {}
    whole = saved(CLASSES[name](**given))
    assert kinds({"model_type": name, **given}) == kinds(whole)
    assert Workload.parse(whole).uncovered == []


@pytest.mark.parametrize("name", [name for name in DECODERS if name not in UNWATCHED])
@pytest.mark.parametrize("varied", [False, True])
def test_cases_are_the_calls_that_the_class_makes(name, varied):
    kind, takes = CLASSES[name], TYPES["text"][name]["defaults"]
    file = {key: value for key, value in settings(kind()).items() if not isinstance(value, list)}
    file["n_layer" if "n_layer" in file else "num_hidden_layers"] = LAYERS
    if "rope_parameters" in vars(kind()) and ("vl" in name or "4v" in name):
        halves = [2, 1, 1] if name == "glm4v_moe_text" else [4, 2, 2]
        file["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": halves}
    if varied:
        changes = {"max_window_layers": 5, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        changes |= (
            {"hidden_size": 32, "head_dim": 16} if "head_dim" in takes and name not in ONE_DEPTH else {}
        )
        file |= {key: value for key, value in changes.items() if key in takes}
    config = kind(**copy.deepcopy(file))
    assert kinds({"model_type": name, **file}) == kinds(saved(config)) == watched_calls(config)


@pytest.mark.parametrize("name", [name for name in TYPES["text"] if name not in DECODERS])
def test_latent_attention_is_named(name):
    for file in ({"model_type": name}, saved(CLASSES[name]())):
        try:
            gaps = "; ".join(Workload.parse(file).uncovered)
        except InvalidArgumentError as error:
            gaps = str(error)
        assert "latent attention" in gaps and "unknown" not in gaps


@pytest.mark.parametrize("name", TYPES["multimodal"])
def test_parts_that_name_no_type_take_their_parent_s(name):
    config = CLASSES[name](text_config={}, vision_config={})
    assert TYPES["multimodal"][name]["text"] == config.text_config.model_type
    assert TYPES["multimodal"][name]["vision"] == config.vision_config.model_type


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_has_the_heads_that_its_class_builds(name):
    config = CLASSES[name]()
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    tower = next(
        kind
        for key, kind in vars(code).items()
        if re.search("Vision.*Attention|^(CLIP|Siglip|Pixtral)Att", key)
    )
    with torch.device("meta"):
        layer = tower(config, **({"layer_idx": 0} if name == "gemma4_vision" else {}))
    for vision in ({"model_type": name}, saved(config)):
        file = {"model_type": "llava", "text_config": {}, "vision_config": vision}
        assert [kind[:3] for kind in kinds(file, "vision")] == [
            (config.num_attention_heads,) * 2 + (layer.head_dim,)
        ]
        assert Workload.parse(file).uncovered == []
