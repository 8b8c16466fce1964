"""scikit-learn's metadata routing for `sample_weight`. Only these methods import it."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

R = TypeVar("R", bound="RoutesWeights")

# scikit-learn's own default, which leaves a request as it is.
UNCHANGED = "$UNCHANGED$"


class RoutesWeights:
    """For an estimator whose `fit` and `score` take `sample_weight`."""

    # The name under which `clone` carries the requests over.
    _metadata_request: Any

    def set_fit_request(self: R, *, sample_weight: bool | str | None = UNCHANGED) -> R:
        """Whether scikit-learn's metadata routing passes weights to `fit`, or under which name."""
        return self._with_request("fit", sample_weight)

    def set_score_request(self: R, *, sample_weight: bool | str | None = UNCHANGED) -> R:
        """Whether scikit-learn's metadata routing passes weights to `score`, or under which name."""
        return self._with_request("score", sample_weight)

    def get_metadata_routing(self) -> Any:
        """Those requests, as scikit-learn's `MetadataRequest`."""
        from sklearn.utils.metadata_routing import MetadataRequest

        if hasattr(self, "_metadata_request"):
            return copy.deepcopy(self._metadata_request)
        requests = MetadataRequest(owner=type(self).__name__)
        for method in (requests.fit, requests.score):
            method.add_request(param="sample_weight", alias=None)
        return requests

    def _with_request(self: R, method: str, alias: bool | str | None) -> R:
        import sklearn

        if not sklearn.get_config().get("enable_metadata_routing"):
            raise RuntimeError(
                f"set_{method}_request needs metadata routing: call "
                "sklearn.set_config(enable_metadata_routing=True) first"
            )
        requests = self.get_metadata_routing()
        if alias != UNCHANGED:
            getattr(requests, method).add_request(param="sample_weight", alias=alias)
        self._metadata_request = requests
        return self
