"""Where the openly hosted datasets are, with the SHA-256 of their files."""

from dpshift.data.benchmarks.download import Download

_UCI = "https://archive.ics.uci.edu/static/public"


def _files(home: str, subfolder: str, checksums: dict[str, str]) -> tuple[Download, ...]:
    return tuple(Download(f"{home}/{name}", subfolder, {name: s}) for name, s in checksums.items())


def _idx(home: str, subfolder: str, *checksums: str) -> tuple[Download, ...]:
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    return _files(home, subfolder, dict(zip(names, checksums, strict=True)))


CIFAR10 = _files(
    "https://www.cs.toronto.edu/~kriz",
    "",
    {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
)
CIFAR10_C = _files(
    "https://zenodo.org/record/2535967/files",
    "",
    {"CIFAR-10-C.tar": "c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7"},
)
MNIST = _idx(
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "mnist",
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)
FASHION_MNIST = _idx(
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    "fashion_mnist",
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)
ADULT = Download(
    f"{_UCI}/2/adult.zip",
    "adult",
    {
        "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
        "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    },
)
DIABETES130 = Download(
    f"{_UCI}/296/diabetes+130-us+hospitals+for+years+1999-2008.zip",
    "diabetes130",
    {"diabetic_data.csv": "0689e7ec031237dc63031b938805c48377748761a3b26acab621567afa24df97"},
)
SENTIMENT = Download(
    f"{_UCI}/331/sentiment+labelled+sentences.zip",
    "sentiment_sentences",
    {
        f"{site}_labelled.txt": checksum
        for site, checksum in (
            ("amazon_cells", "47003fc0a0d4840b00e96e715b6189bad09e7443a3da41c4cbe12ffc79f86ae3"),
            ("imdb", "aef2e49e3da25714d61175e3a6e68eeef74a20a2f914318dc3be9947ea86512d"),
            ("yelp", "c76468b7b5c6e56a0804d728345c5f84aa2142ddb214420f61cc9cfd4c00d2ea"),
        )
    },
)
