# The shape of the public dataset laion/r2egym-1k-rootless-apptainer.
# It needs the Hugging Face Hub, GitHub, Docker Hub and a package index.
format_version: 1
name: r2egym-1k

source:
  hub: open-thoughts/TaskTrove
  revision: 946884702046be1a7dcea2638186ad6b0d2ea103
  subdirectory: laion__r2egym-patched-full-oracle-v3

select:
  buffer: 1280
  minimum: 1000  # a gate, not a cap: every task that passes is kept
  seed: 0
  strategy: balanced
  exclude_repositories: [biolab/orange3]
  subsets: {overfit-train: 100, diagnostic-validation: 100}

images:
  architectures: [aarch64]

wheelhouse:
  requirements: [chardet]
