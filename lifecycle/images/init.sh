#!/snapbox/busybox sh
# The guest's first process: mounts the root disk, prepares it, and hands over to /run/snapbox/start.
/snapbox/busybox mkdir -p /bin /dev /new
/snapbox/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
exec </dev/console >/dev/console 2>&1

for module in /modules/*.ko; do
  [ -e "$module" ] && insmod "$module"
done
for _ in $(seq 20); do
  [ -b /dev/vda ] && break
  sleep 0.1
done
mount -t ext4 -o noatime /dev/vda /new || { echo "snapbox: cannot mount the root disk"; exit 1; }

cd /new || exit 1
mkdir -p dev etc home proc root run sys tmp
mount --move /dev dev
mkdir -p dev/pts dev/shm
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
mount -t devpts -o gid=5,mode=620,ptmxmode=666 pts dev/pts
mount -t tmpfs -o nosuid,nodev shm dev/shm
mount -t tmpfs -o nosuid,nodev,mode=755 run run
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mkdir -m 1777 run/lock
chmod 1777 tmp
cp -a /snapbox run/snapbox

hostname sandbox
[ -s etc/hosts ] || printf '127.0.0.1 localhost sandbox\n::1 localhost\n' >etc/hosts
ip link set lo up
ip link set eth0 up
ip address add @ADDRESS@ dev eth0
ip route add default via @GATEWAY@
rm -f etc/resolv.conf
echo 'nameserver @GATEWAY@' >etc/resolv.conf

touch etc/passwd etc/group
grep -q '^root:' etc/passwd || echo 'root:x:0:0::/root:/bin/sh' >>etc/passwd
if ! grep -q '^user:' etc/passwd; then
  id=1000
  while cut -d: -f3 etc/passwd etc/group | grep -qx $id; do id=$((id + 1)); done
  shell=/bin/sh
  chroot . /run/snapbox/busybox test -x /bin/bash && shell=/bin/bash
  echo "user:x:$id:$id::/home/user:$shell" >>etc/passwd
  echo "user:x:$id:" >>etc/group
  [ -e etc/shadow ] && echo 'user:*:19000:0:99999:7:::' >>etc/shadow
  mkdir -p home/user etc/sudoers.d
  [ -d etc/skel ] && cp -a etc/skel/. home/user
  chown -R $id:$id home/user
  echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >etc/sudoers.d/user
  chmod 440 etc/sudoers.d/user
fi

cd /
exec switch_root /new /run/snapbox/busybox sh /run/snapbox/start
