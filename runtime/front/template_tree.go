package main

import (
	"iter"
	"slices"
	"strings"
	"text/template/parse"
)

// tags are how a model marks the parts of its answer. The runtime splits the answer by them.
type tags struct {
	// Thinking is the opening tag and the closing one, or nil.
	Thinking []string `json:"thinking,omitempty"`
	// ToolCall comes before a call. Without one, a call is bare JSON.
	ToolCall string `json:"tool_call,omitempty"`
}

// inUse leaves thinking in the answer's text unless it was asked for, as Ollama does.
func (t tags) inUse(think thinking) tags {
	if !think.enabled {
		t.Thinking = nil
	}
	return t
}

// findTags reads the tags from how a template writes the model's earlier answers.
func findTags(root *parse.ListNode) tags {
	return tags{Thinking: thinkingTags(root), ToolCall: toolCallTag(root)}
}

// thinkingTags are the texts at the two ends of the block that prints a message's .Thinking.
func thinkingTags(root *parse.ListNode) []string {
	printsThinking := func(node parse.Node) bool {
		return node.Type() == parse.NodeAction && mentions(node, "Thinking")
	}
	for node := range descendants(root) {
		block, isBlock := node.(*parse.ListNode)
		if !isBlock || !slices.ContainsFunc(block.Nodes, printsThinking) {
			continue
		}
		opening := literalText(block.Nodes[0])
		closing := literalText(block.Nodes[len(block.Nodes)-1])
		if opening != "" && closing != "" {
			return []string{opening, closing}
		}
	}
	return nil
}

// toolCallTag is the first text under `if .ToolCalls`, up to where the JSON of a call starts.
func toolCallTag(root *parse.ListNode) string {
	for node := range descendants(root) {
		condition, isIf := node.(*parse.IfNode)
		if isIf && mentions(condition.Pipe, "ToolCalls") {
			tag, _, _ := strings.Cut(firstText(condition.List), "{")
			return strings.TrimSpace(tag)
		}
	}
	return ""
}

// firstText is empty if an action comes before any text.
func firstText(block *parse.ListNode) string {
	for node := range descendants(block) {
		if node.Type() == parse.NodeAction {
			break
		}
		if text := literalText(node); text != "" {
			return text
		}
	}
	return ""
}

func literalText(node parse.Node) string {
	if text, isText := node.(*parse.TextNode); isText {
		return strings.TrimSpace(string(text.Text))
	}
	return ""
}

func mentions(root parse.Node, field string) bool {
	for node := range descendants(root) {
		if slices.Contains(fieldNames(node), field) {
			return true
		}
	}
	return false
}

// fieldNames are the parts of `.A.B` or `$a.B`.
func fieldNames(node parse.Node) []string {
	switch node := node.(type) {
	case *parse.FieldNode:
		return node.Ident
	case *parse.VariableNode:
		return node.Ident
	}
	return nil
}

// branchOf is nil unless the node is an if, a range or a with.
func branchOf(node parse.Node) *parse.BranchNode {
	switch node := node.(type) {
	case *parse.IfNode:
		return &node.BranchNode
	case *parse.RangeNode:
		return &node.BranchNode
	case *parse.WithNode:
		return &node.BranchNode
	}
	return nil
}

// descendants yields a node and all that are under it, in the order of the source.
func descendants(root parse.Node) iter.Seq[parse.Node] {
	return func(yield func(parse.Node) bool) {
		stack := []parse.Node{root}
		for len(stack) > 0 {
			node := stack[len(stack)-1]
			stack = stack[:len(stack)-1]
			if !yield(node) {
				return
			}
			for _, child := range slices.Backward(children(node)) {
				stack = append(stack, child)
			}
		}
	}
}

func children(node parse.Node) []parse.Node {
	if branch := branchOf(node); branch != nil {
		if branch.ElseList == nil {
			return []parse.Node{branch.Pipe, branch.List}
		}
		return []parse.Node{branch.Pipe, branch.List, branch.ElseList}
	}

	switch node := node.(type) {
	case *parse.ListNode:
		return node.Nodes
	case *parse.ActionNode:
		return []parse.Node{node.Pipe}
	case *parse.TemplateNode:
		if node.Pipe != nil {
			return []parse.Node{node.Pipe}
		}
	case *parse.ChainNode:
		return []parse.Node{node.Node}
	case *parse.PipeNode:
		var arguments []parse.Node
		for _, command := range node.Cmds {
			arguments = append(arguments, command.Args...)
		}
		return arguments
	}
	return nil
}
