"""The id of an environment, and a spec from which `gymnasium.make` builds it again."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

# The vector wrappers that leave observations, actions, rewards and endings as they are.
_ONLOOKERS = {
    "gymnasium.wrappers.vector.common.RecordEpisodeStatistics",
    "gymnasium.wrappers.vector.dict_info_to_list.DictInfoToList",
    "gymnasium.wrappers.vector.rendering.HumanRendering",
    "gymnasium.wrappers.vector.rendering.RecordVideo",
    "mmreplay.integrations.gymnasium.RecordVector",
}
_MAKE_VEC_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs")


def wrappers_of(env: gymnasium.Env | VectorEnv) -> Iterator[gymnasium.Wrapper | VectorWrapper]:
    """The wrappers of one environment or of a vector, outermost first."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def env_id(env: gymnasium.Env | VectorEnv) -> str | None:
    inner = getattr(env.unwrapped, "envs", None) or [env]
    spec = env.unwrapped.spec or inner[0].unwrapped.spec
    return str(spec.id) if hasattr(spec, "id") else None  # EnvPool's is of another class


def of_one(env: gymnasium.Env) -> str | None:
    """The spec as JSON, or None if that would not build the same environment."""
    try:
        return _as_json(env.spec) if _has_time_limit_in_place(env) else None
    except AttributeError:  # a wrapper inherits RecordConstructorArgs, and never calls it
        return None


def of_vector(envs: VectorEnv) -> str | None:
    """As `of_one`, for a sub-environment. All must be alike, and no wrapper may change them."""
    if not {_full_name(type(wrapper)) for wrapper in wrappers_of(envs)} <= _ONLOOKERS:
        return None
    base = envs.unwrapped
    if isinstance(base, SyncVectorEnv):
        first, *others = map(of_one, base.envs)
        return first if all(are_alike(first, other) for other in others) else None

    # What `make_vec` was given must do. Asking a process for a spec that it cannot pickle ends it.
    spec = base.spec
    if not isinstance(spec, EnvSpec) or "wrappers" in spec.kwargs:
        return None
    # Another library's native vector may differ from its single environment, as ale-py's does.
    if not isinstance(base, AsyncVectorEnv) and not type(base).__module__.startswith("gymnasium."):
        return None
    kwargs = {key: value for key, value in spec.kwargs.items() if key not in _MAKE_VEC_ARGUMENTS}
    kwargs.pop("disable_env_checker", None)
    limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
    if limit == -1:  # This is how `make` is told to apply no limit.
        limit = None
    return _as_json(dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit))


def are_alike(first: object, second: object) -> bool:
    """Whether two specs in JSON build environments that play the same."""
    rules = _rules(first)
    return rules is not None and rules == _rules(second)


def _rules(text: Any) -> list[object] | None:
    try:
        spec = json.loads(text)
        kwargs = {key: value for key, value in spec["kwargs"].items() if key != "render_mode"}
        return [spec["id"], kwargs, spec["max_episode_steps"], spec["additional_wrappers"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _has_time_limit_in_place(env: gymnasium.Env) -> bool:
    """A spec keeps the outermost limit alone, and puts it inside wrappers that may skip steps."""
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, TimeLimit) and isinstance(wrapper.spec, EnvSpec):
            inner = wrapper.env.spec
            is_looser = wrapper.spec.max_episode_steps > (inner.max_episode_steps or float("inf"))
            if inner.additional_wrappers or is_looser:
                return False
    return True


def _as_json(spec: object) -> str | None:
    if not isinstance(spec, EnvSpec) or any(w.kwargs is None for w in spec.additional_wrappers):
        return None
    try:
        named = dataclasses.replace(
            spec,
            entry_point=_as_text(spec.entry_point),
            vector_entry_point=spec.vector_entry_point and _as_text(spec.vector_entry_point),
        )
        for part in (named, *named.additional_wrappers):
            load_env_creator(part.entry_point)
        text: str = named.to_json()
    except (AttributeError, ImportError, TypeError, ValueError):
        return None
    # JSON turns a tuple into a list, which some wrappers refuse, and an integer key into a string.
    return text if EnvSpec.from_json(text) == named else None


def _as_text(entry_point: str | Callable[..., object]) -> str:
    """Gymnasium registers a class or function as it is, but serialises only a name."""
    if isinstance(entry_point, str):
        return entry_point
    name = f"{entry_point.__module__}:{entry_point.__qualname__}"
    if load_env_creator(name) is not entry_point:
        raise ValueError(f"{name} is something else")
    return name


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
