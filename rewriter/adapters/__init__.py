"""All knowledge of other libraries: one module or folder for each, named as the library is imported.

An adapter has `install(host)`, which is called once the script has imported its library. It imports only
`rewriter.plugin` and other adapters. docs/plugins.md says how to write one, and `_probing.py` what else it may offer.
"""

OTHER_NAMES = {
    "IPython": "ipython",
    "lightning_fabric": "lightning:install_lightning_fabric",
    "pytorch_lightning": "lightning:install_pytorch_lightning",
    "mlflow.tracking": "_mlflow_replay",
    "mlx.core": "mlx:install_core",
    "stable_baselines3.common.vec_env.subproc_vec_env": "_subproc_vec_env:install",
}
"""The modules whose adapter has another name, and which of its functions to call."""

WITH_WRITERS = ("cv2", "dbm", "h5py", "lightgbm", "pyarrow", "safetensors", "sqlite3", "tensorflow", "torch", "xgboost")
"""The adapters that list, as `WRITERS`, the calls by which their library writes files from C."""
