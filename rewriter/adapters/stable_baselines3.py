"""Stable-Baselines3, and the algorithms of other packages that inherit its `learn`."""

from rewriter.plugin import Host


def install(host: Host) -> None:
    host.wrap_loop("stable_baselines3.common.on_policy_algorithm:OnPolicyAlgorithm.learn")
    host.wrap_loop("stable_baselines3.common.off_policy_algorithm:OffPolicyAlgorithm.learn")
