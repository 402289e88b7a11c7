# Ray's cluster launcher runs 1P1D on three existing hosts. This was never launched: see README.md.
# Replace the addresses and the user. Then, from the root of the checkout:
#
#   ray up deploy/ray-cluster.yaml
#   ray exec deploy/ray-cluster.yaml 'cat ~/.splitflash.env'             # the API key
#   ray exec deploy/ray-cluster.yaml 'journalctl --user -fu splitflash'  # the log
#   ray exec deploy/ray-cluster.yaml 'systemctl --user stop splitflash'  # drain, before `ray down`
#
# Every host needs the same Python (3.11 or later, with venv and headers), g++ and rsync. The head
# needs systemd. `ray up` gives each host Ray's token, but the workers' UCX ports ask for none.
# So open only SSH and the head's port 8000 to other machines.
cluster_name: splitflash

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
  - cd ~/splitflash && ~/splitflash-venv/bin/pip install -c constraints.txt . 'ray[default]'
  # The launcher calls a bare `ray`, in shells that read this file.
  - grep -q splitflash-venv ~/.bashrc || echo 'export PATH=~/splitflash-venv/bin:$PATH' >> ~/.bashrc

head_setup_commands:
  - loginctl enable-linger  # or the router would end with the SSH session
  - >-
    test -s ~/.splitflash.env || (umask 077 && python3 -c
    'import secrets; print("SPLITFLASH_API_KEY=" + secrets.token_hex())' > ~/.splitflash.env)

head_start_ray_commands:
  - systemctl --user stop splitflash || true  # drain while Ray is still up
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  # The worker hosts only begin to install now, so the placement timeout is long. The router waits
  # for them, and then takes their GPUs if they have any. KillMode=mixed sends SIGTERM to it alone.
  - >-
    systemd-run --user --unit=splitflash --collect -p Restart=always -p RestartSec=5
    -p KillMode=mixed -p EnvironmentFile=$HOME/.splitflash.env
    ~/splitflash-venv/bin/splitflash serve
    --config $HOME/splitflash/deploy/topologies/1p1d.yaml
    --ray-address auto --host 0.0.0.0
    --set 'prefill.resources={prefill: 1}' --set 'decode.resources={decode: 1}'
    --set cluster.port_range=20000-20100 --set cluster.placement_timeout_s=1800

# This provider has one node type, so a host takes its role from its address.
worker_start_ray_commands:
  - ray stop
  - >-
    if hostname -I | grep -qwF 192.0.2.11;
    then ray start --address=$RAY_HEAD_IP:6379 --resources='{"prefill": 1}';
    else ray start --address=$RAY_HEAD_IP:6379 --resources='{"decode": 1}'; fi
