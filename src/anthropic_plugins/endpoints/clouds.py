"""Bedrock, Vertex and Foundry: finding the address, and where the machine's credentials may go."""

import os
import re
from importlib.util import find_spec
from typing import NamedTuple

from anthropic_plugins.endpoints.profiles import Profile
from turnkeep.core.endpoints import origin_of
from turnkeep.core.errors import ConfigError
from turnkeep.core.settings import Config


class _Conventions(NamedTuple):
    """The variables that the cloud's users already set, and what the SDK needs installed."""

    url: str
    key: str | None = None
    regions: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()
    extra: str | None = None
    module: str | None = None
    """What the extra installs. It finds the machine's credentials."""


_BEDROCK = _Conventions(
    "ANTHROPIC_BEDROCK_BASE_URL",
    "AWS_BEARER_TOKEN_BEDROCK",
    regions=("AWS_REGION", "AWS_DEFAULT_REGION"),
    extra="bedrock",
    module="boto3",
)
_CLOUDS = {
    "bedrock": _BEDROCK,
    "bedrock-mantle": _BEDROCK._replace(url="ANTHROPIC_BEDROCK_MANTLE_BASE_URL"),
    "vertex": _Conventions(
        "ANTHROPIC_VERTEX_BASE_URL",
        regions=("CLOUD_ML_REGION",),
        projects=("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
        extra="vertex",
        module="google.auth",
    ),
    "foundry": _Conventions("ANTHROPIC_FOUNDRY_BASE_URL", "ANTHROPIC_FOUNDRY_API_KEY"),
}
# Bedrock serves the models before 4.7 only under its first version of the API.
_OLDER_MODEL = re.compile(r"claude-(3-|[a-z]+-4-([0-6]\b|\d{8}))")
_OLDER_VERSION = "bedrock-2023-05-31"
_VERTEX_URLS = {
    "global": "https://aiplatform.googleapis.com",
    "us": "https://aiplatform.us.rep.googleapis.com",
    "eu": "https://aiplatform.eu.rep.googleapis.com",
}


def complete(config: Config, profile: Profile) -> None:
    cloud = _CLOUDS[str(profile.cloud)]
    if not config["cloud_region"] and (region := profile.region_of(config["base_url"])):
        config["cloud_region"], config.sources["cloud_region"] = region, config.sources["base_url"]
    _from_environment(config, "cloud_region", cloud.regions)
    _from_environment(config, "cloud_project", cloud.projects)
    if config.sources["base_url"] == "default":
        _leave_official_host(config)
        config["base_url"] = _usual_url(config, profile)
    is_older = profile.cloud == "bedrock" and _OLDER_MODEL.search(config["model"] or "")
    if is_older and config.sources["anthropic_version"] == "default":
        config["anthropic_version"] = _OLDER_VERSION
    has_key = config["api_key"] or config["api_key_env"]
    if not has_key and cloud.key and _variable(cloud.key) and _is_trusted(config, profile):
        config["api_key_env"], config.sources["api_key_env"] = cloud.key, "environment"


def check(config: Config, profile: Profile) -> None:
    """Raise unless a request can be made, and with a credential that is meant for this host."""
    cloud = _CLOUDS[str(profile.cloud)]
    for key, variables in (("cloud_region", cloud.regions), ("cloud_project", cloud.projects)):
        if variables and not config[key]:
            raise ConfigError(f"The profile {profile.name} needs {key}. Set it, or {variables[0]}.")
    if cloud.module and not _is_installed(cloud.module):
        raise ConfigError(
            f"The profile {profile.name} needs an extra. "
            f'Run pip install ".[{cloud.extra}]" in turnkeep\'s folder.'
        )
    if config["api_key"]:
        return
    if not cloud.module:
        raise ConfigError(f"There is no key for {profile.name}. Set api_key, or {cloud.key}.")
    if not _is_trusted(config, profile):
        raise ConfigError(
            f"{config['base_url']} is no host of {profile.name}, so this machine's cloud "
            f"credentials are not sent there. Name it in {cloud.url}, or set api_key."
        )


def enforces_schemas(profile: Profile, model_id: str) -> bool:
    """Bedrock has structured outputs only on its older route, for the models before 4.7."""
    if profile.cloud == "bedrock":
        return bool(_OLDER_MODEL.search(model_id))
    return profile.cloud != "bedrock-mantle"


def _is_trusted(config: Config, profile: Profile) -> bool:
    url, named = config["base_url"], _variable(_CLOUDS[str(profile.cloud)].url)
    return origin_of(url) == origin_of(named) or (url.startswith("https:") and profile.is_at(url))


def _leave_official_host(config: Config) -> None:
    """What was set with no base_url beside it belongs to Anthropic's own host."""
    for key in ("api_key", "api_key_env", "headers"):
        if config[key] and config.sources[key] == config.sources["profile"]:
            raise ConfigError(f"{key} belongs to one endpoint. Set base_url beside it.")
        config[key], config.sources[key] = None, "default"


def _usual_url(config: Config, profile: Profile) -> str:
    cloud, region = _CLOUDS[str(profile.cloud)], config["cloud_region"]
    if named := _variable(cloud.url):
        return str(config.settings["base_url"].check(named))
    if not (cloud.regions and profile.base_url):
        raise ConfigError(f"The profile {profile.name} needs a base_url: {profile.base_url}.")
    if not region:
        raise ConfigError(
            f"The profile {profile.name} needs cloud_region. Set it, or {cloud.regions[0]}."
        )
    if profile.cloud == "vertex" and region in _VERTEX_URLS:
        return _VERTEX_URLS[region]
    return profile.base_url.replace("{region}", region)


def _from_environment(config: Config, key: str, variables: tuple[str, ...]) -> None:
    if not config[key] and (value := next(filter(None, map(_variable, variables)), None)):
        config[key], config.sources[key] = config.settings[key].check(value), "environment"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
