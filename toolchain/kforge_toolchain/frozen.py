"""The base of every type that is stored or sent to a worker."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """Immutable, and the same after a trip through JSON."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")
