# Ray's cluster launcher runs 1P1D on three existing hosts. docs/deployment.md is the manual.
# Replace the addresses, wherever they stand, and the user. Then, from the root of the checkout:
#
#   ray up deploy/ray-cluster.yaml                                       # returns once it serves
#   ray exec deploy/ray-cluster.yaml 'cat ~/.splitflash.env'             # the API and admin keys
#   ray exec deploy/ray-cluster.yaml 'tail -f ~/splitflash.log'
#   ray exec deploy/ray-cluster.yaml '~/splitflash/deploy/router.sh stop'  # drain, before:
#   ray down deploy/ray-cluster.yaml
#
# Every host needs the same Python (3.11 or later, with venv and headers), g++ and rsync.
# `ray up` gives each host Ray's token, but the workers' UCX ports ask for none. So open only SSH
# and the head's port 8000 to other machines.
cluster_name: splitflash
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10  # the router
  worker_ips: [192.0.2.11, 192.0.2.12]  # prefill and decode, both kept running

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/splitflash  # copied to the head, which sets up the workers

# Each host builds the checkout itself, so that the CPU kernels fit its libraries.
file_mounts:
  ~/splitflash: .
rsync_exclude: ["**/.git"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/splitflash-venv
  - cd ~/splitflash && rm -rf build && ~/splitflash-venv/bin/pip install -c constraints.txt .
  # The launcher calls a bare `ray`, in shells that read this file.
  - grep -q splitflash-venv ~/.bashrc || echo 'export PATH=~/splitflash-venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ~/splitflash/deploy/router.sh stop  # drain while Ray is still up
  - ray stop
  # With this provider, Ray 2.61's default autoscaler never starts the second worker host.
  # Without its address, Ray would take that of the default route, or loopback if there is none.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --node-ip-address=192.0.2.10 --port=6379
    --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # The worker hosts only begin to install now, so the placement timeout is long. The router waits
  # for them, and then takes their GPUs if they have any. The autoscaler's events would fill its log
  # with errors about that wait.
  - >-
    RAY_SCHEDULER_EVENTS=0 ~/splitflash/deploy/router.sh start
    --config $HOME/splitflash/deploy/topologies/1p1d.yaml
    --ray-address auto --host 0.0.0.0
    --set 'prefill.resources={prefill: 1}' --set 'decode.resources={decode: 1}'
    --set cluster.port_range=20000-20100 --set cluster.placement_timeout_s=1800

# This provider has one node type, so a host takes its role from its address. It has room
# for two workers, so that `splitflash update` can start a new one beside the old.
worker_start_ray_commands:
  - ray stop
  - >-
    if hostname -I | grep -qwF 192.0.2.11;
    then ~/splitflash/deploy/join-ray.sh $RAY_HEAD_IP 6379 --resources='{"prefill": 2}';
    else ~/splitflash/deploy/join-ray.sh $RAY_HEAD_IP 6379 --resources='{"decode": 2}'; fi
