"""Files from the Hugging Face hub. The models that we name are pinned, so that a new upload cannot change a result."""

from pathlib import Path

from ..util.errors import UserError

REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}


class DownloadError(UserError):
    """The hub is out of reach, and the file is not in the cache."""


def download(repository: str, name: str) -> str:
    """The file's path in the hub's cache. A pinned file that is there already needs no network."""
    from huggingface_hub import errors, hf_hub_download

    revision = REVISIONS.get(repository)
    try:
        return hf_hub_download(repository, name, revision=revision)
    except (errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError):
        raise UserError(f"{repository} has no {name} at revision {revision or 'main'}.") from None
    except Exception as error:  # Each of the hub's transports has errors of its own.
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) and not revision:
            raise UserError(f"{repository} is neither a path nor a model that huggingface.co lets you read.") from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        command = f"hf download {repository} {name}" + (f" --revision {revision}" if revision else "")
        raise DownloadError(
            f"Cannot download {repository} from huggingface.co: {cause}\nIf this machine is offline, run `{command}` "
            "on one that is not, and point HF_HOME at that cache (by default ~/.cache/huggingface)."
        ) from None


def download_model(repository: str) -> Path:
    """The folder that holds the model's config.json and model.safetensors."""
    download(repository, "config.json")
    return Path(download(repository, "model.safetensors")).parent
