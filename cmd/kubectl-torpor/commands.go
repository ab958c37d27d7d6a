package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/torpor/torpor/internal/plugin"
)

func (c *cli) list() *cobra.Command {
	var everywhere bool
	var selector string
	cmd := c.command("ls", "List VMs, also those that have no pod", "kubectl torpor ls\nkubectl torpor ls -A -o json",
		func(ctx context.Context, client *plugin.Client, _ []string) error {
			if everywhere {
				client.Namespace = ""
			}
			all, err := client.List(ctx, selector)
			if err != nil {
				return err
			}
			return show(&c.output, all, vmRows(all, everywhere))
		})
	cmd.Aliases = []string{"list"}
	cmd.Flags().BoolVarP(&everywhere, "all-namespaces", "A", false, "list those of all namespaces")
	cmd.Flags().StringVarP(&selector, "selector", "l", "", "list only pods with these labels")
	return cmd
}

func (c *cli) describe() *cobra.Command {
	return c.command("describe VM", "Show a VM and its checkpoints, by the name of its pod or its own", "kubectl torpor describe desk",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			d, err := client.Describe(ctx, args[0])
			if err != nil {
				return err
			}
			return show(&c.output, d, descriptionRows(d))
		})
}

func (c *cli) hibernate() *cobra.Command {
	return c.withSelection("hibernate", "Save VMs, and free their memory and CPUs", (*plugin.Client).Hibernate)
}

func (c *cli) wake() *cobra.Command {
	return c.withSelection("wake", "Let hibernated VMs continue", (*plugin.Client).Wake)
}

func (c *cli) withSelection(name, short string, do func(*plugin.Client, context.Context, plugin.Selection) ([]plugin.VM, error)) *cobra.Command {
	var s plugin.Selection
	cmd := c.command(name+" [POD...]", short, fmt.Sprintf("kubectl torpor %s desk\nkubectl torpor %[1]s -l team=design", name),
		func(ctx context.Context, client *plugin.Client, args []string) error {
			s.Names = args
			return c.showVMs(do(client, ctx, s))
		})
	cmd.Flags().StringVarP(&s.Selector, "selector", "l", "", "the labels of the pods")
	cmd.Flags().BoolVar(&s.All, "all", false, "every VM of the namespace")
	return cmd
}

func (c *cli) checkpoint() *cobra.Command {
	return c.command("checkpoint POD NAME", "Keep a VM's memory, disks and volumes as they are now, while it runs on", "kubectl torpor checkpoint desk before-upgrade",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			taken, err := client.Checkpoint(ctx, args[0], args[1])
			if err != nil {
				return err
			}
			return show(&c.output, taken, checkpointRows([]plugin.Checkpoint{taken}))
		})
}

func (c *cli) history() *cobra.Command {
	return c.command("history VM", "List the checkpoints of a pod or a VM, also after it is gone", "kubectl torpor history desk",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			all, err := client.History(ctx, args[0])
			if err != nil {
				return err
			}
			return show(&c.output, all, checkpointRows(all))
		})
}

func (c *cli) rollback() *cobra.Command {
	return c.command("rollback POD CHECKPOINT", "Return a pod to a checkpoint, and keep what that replaces as another", "kubectl torpor rollback desk before-upgrade",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			v, err := client.Rollback(ctx, args[0], args[1])
			if err != nil {
				return err
			}
			return show(&c.output, v, [][]string{{v.Pod + ": " + v.Message}})
		})
}

func (c *cli) fork() *cobra.Command {
	var o plugin.ForkOptions
	var labelText string
	var cmd *cobra.Command
	cmd = c.command("fork POD NEW", "Start pods whose VMs are copies of a pod's, each with its own identity and volumes",
		"kubectl torpor fork desk trial\nkubectl torpor fork desk trial --count 4 --checkpoint before-upgrade --labels app=trial",
		func(ctx context.Context, client *plugin.Client, args []string) (err error) {
			if cmd.Flags().Changed("count") && o.Count == 0 {
				return errors.New("--count is 0")
			}
			if cmd.Flags().Changed("labels") {
				if o.Labels, err = labels.ConvertSelectorToLabelsMap(labelText); err != nil {
					return fmt.Errorf("--labels: %w", err)
				}
			}
			return c.showVMs(client.Fork(ctx, args[0], args[1], o))
		})
	cmd.Flags().IntVar(&o.Count, "count", 0, "make so many, named NEW-1, NEW-2 and so on")
	cmd.Flags().StringVar(&o.Checkpoint, "checkpoint", "", "start from this checkpoint of the pod, and not from its state now")
	cmd.Flags().StringVar(&labelText, "labels", "", "the labels of the new pods, such as app=trial,team=design; they get none of the pod's")
	_ = cmd.RegisterFlagCompletionFunc("checkpoint", func(cmd *cobra.Command, given []string, _ string) ([]string, cobra.ShellCompDirective) {
		return c.complete(cmd.Context(), "CHECKPOINT", given), cobra.ShellCompDirectiveNoFileComp
	})
	return cmd
}

func (c *cli) move() *cobra.Command {
	var node string
	cmd := c.command("move POD", "Continue a VM on another node, in a new pod of the same name", "kubectl torpor move desk --to node-2",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			if node == "" {
				return errors.New("name the node with --to")
			}
			return c.showVM(client.Move(ctx, args[0], node))
		})
	cmd.Flags().StringVar(&node, "to", "", "the node")
	return cmd
}

func (c *cli) reboot() *cobra.Command {
	return c.command("reboot POD", "Boot a VM from its disks, with any size that is pending; this gives up its memory", "kubectl torpor reboot desk",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			return c.showVM(client.Reboot(ctx, args[0]))
		})
}

func (c *cli) remove() *cobra.Command {
	var all, yes bool
	cmd := c.command("rm VM [CHECKPOINT...]", "Discard checkpoints, or else the saved state of a VM that has no pod",
		"kubectl torpor rm desk before-upgrade\nkubectl torpor rm desk --all --yes",
		func(ctx context.Context, client *plugin.Client, args []string) error {
			removal, err := client.PlanRemoval(ctx, args[0], args[1:], all)
			if err != nil {
				return err
			}
			if err := c.confirm(ctx, removalLines(removal), yes); err != nil {
				return err
			}
			if err := client.Remove(ctx, removal); err != nil {
				return err
			}
			return show(&c.output, removal, [][]string{{"removed"}})
		})
	cmd.Flags().BoolVar(&all, "all", false, "discard the VM's checkpoints too")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}
