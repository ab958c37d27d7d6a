package tools

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/sparse"
)

// The disk has a partition for the boot loader, and one for the root.
const (
	sector              = 512
	loaderAt, loaderEnd = 1 << 20, 65 << 20
	diskSize            = 1 << 30
)

// services are systemd units that start at boot. As in the lab's image, the token that is served exists only in memory.
var services = map[string]string{
	"dhclient": "[Unit]\nWants=sys-subsystem-net-devices-eth0.device\nAfter=sys-subsystem-net-devices-eth0.device\n[Service]\nExecStart=/sbin/dhclient -d eth0\n",
	"token": "[Service]\nRuntimeDirectory=www\nExecStartPre=/bin/sh -c 'cat /proc/sys/kernel/random/uuid >/run/www/index.html'\n" +
		"ExecStart=/bin/busybox httpd -f -p 80 -h /run/www\n",
}

// configure sets the system up to ask for a lease with dhclient, run cloud-init,
// and offer a root shell on its serial console.
func (s System) configure() (err error) {
	files := map[string]string{
		"etc/hostname": "", "etc/resolv.conf": "", "etc/machine-id": "",
		"etc/cloud/cloud.cfg.d/90-lab.cfg":                          "network: {config: disabled}\ndatasource_list: [NoCloud, None]\ncloud_init_modules: [set_hostname, write-files]\ncloud_config_modules: []\ncloud_final_modules: []\n",
		"etc/systemd/system/serial-getty@.service.d/autologin.conf": "[Service]\nExecStart=\nExecStart=-/sbin/agetty --autologin root %I 115200 dumb\n",
	}
	for name, unit := range services {
		files["etc/systemd/system/"+name+".service"] = unit
		err = errors.Join(err, os.Symlink("../"+name+".service", filepath.Join(s.Root(), "etc/systemd/system/multi-user.target.wants", name+".service")))
	}
	for name, content := range files {
		path := filepath.Join(s.Root(), name)
		err = errors.Join(err, os.RemoveAll(path), os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
	}
	return err
}

func (s System) archiveCommand() []string {
	return []string{"tar", "--create", "--numeric-owner", "--xattrs", "--file", s.Archive(), "--directory", s.Root(), "."}
}

// pack makes the system's Archive and Disk from its Root.
func (s System) pack(ctx context.Context) error {
	raw := filepath.Join(string(s), "disk.raw")
	entry := filepath.Join(string(s), "debian.conf")
	defer os.Remove(raw)
	defer os.Remove(entry)
	err := errors.Join(
		sparse.Create(raw, diskSize, partition),
		os.WriteFile(entry, []byte("linux /vmlinuz\ninitrd /initrd.img\noptions root=/dev/vda2 rw console=ttyS0 net.ifnames=0 no_timer_check\n"), 0o644))
	if err != nil {
		return err
	}
	loader := fmt.Sprint(raw, "@@", loaderAt)
	for _, line := range [][]string{
		s.archiveCommand(),
		{"mtools", "-c", "mformat", "-i", loader, "-T", fmt.Sprint((loaderEnd - loaderAt) / sector), "::"},
		{"mtools", "-c", "mmd", "-i", loader, "::EFI", "::EFI/BOOT", "::loader", "::loader/entries"},
		{"mtools", "-c", "mcopy", "-i", loader, filepath.Join(s.Root(), "usr/lib/systemd/boot/efi/systemd-bootx64.efi"), "::EFI/BOOT/BOOTX64.EFI"},
		{"mtools", "-c", "mcopy", "-i", loader, entry, "::loader/entries"},
		{"mtools", "-c", "mcopy", "-i", loader, filepath.Join(s.Root(), "vmlinuz"), filepath.Join(s.Root(), "initrd.img"), "::"},
		{"mke2fs", "-q", "-F", "-t", "ext4", "-E", fmt.Sprint("nodiscard,offset=", loaderEnd), "-d", s.Root(), raw, fmt.Sprint((diskSize-loaderEnd)>>20, "M")},
		{"qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, s.Disk()},
	} {
		if _, err := output(exec.CommandContext(ctx, line[0], line[1:]...)); err != nil {
			return err
		}
	}
	return nil
}

// partition writes a master boot record.
func partition(disk *os.File) error {
	const tableAt, uefi, linux = 446, 0xef, 0x83
	type entry struct {
		_              [4]byte
		Kind           byte
		_              [3]byte
		First, Sectors uint32
	}
	table, err := binary.Append(nil, binary.LittleEndian, [4]entry{
		{Kind: uefi, First: loaderAt / sector, Sectors: (loaderEnd - loaderAt) / sector},
		{Kind: linux, First: loaderEnd / sector, Sectors: (diskSize - loaderEnd) / sector},
	})
	if err == nil {
		_, err = disk.WriteAt(append(table, 0x55, 0xaa), tableAt)
	}
	return err
}
