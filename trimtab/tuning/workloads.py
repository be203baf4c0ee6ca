"""Tags the trials of a study, so that those from before and after an edit of a job's files are never compared."""

import hashlib
import json

from trimtab.tuning.study import Study


def workload_tag(study: Study, settings_tag: str, fingerprints: object) -> str:
    """The first fingerprints that a study sees get the plain tag, and so join any trials that were made without."""
    key = f"fingerprints of {settings_tag}"
    content = json.dumps(fingerprints, sort_keys=True)
    if key not in study.optuna.user_attrs:
        study.optuna.set_user_attr(key, content)
    if study.optuna.user_attrs[key] == content:
        return settings_tag
    return f"{settings_tag}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"
