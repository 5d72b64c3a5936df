package main

import (
	"context"
	"slices"
	"strings"
	"text/template"
	"text/template/parse"
)

// A goTemplate is one of Ollama's. Newer ones range over .Messages. Older ones describe one turn,
// and run once for each.
type goTemplate struct {
	source string
	// reads has the names of the fields that it mentions, in lower case.
	reads map[string]bool
	tags  tags
}

func parseTemplate(source string) (*goTemplate, error) {
	if len(source) > maxTemplateBytes {
		return nil, badRequest("the template is larger than %d KiB", maxTemplateBytes>>10)
	}
	parsed, err := newTemplate(&budget{}).Parse(source)
	if err != nil {
		return nil, badRequest("%v", err)
	}

	t := &goTemplate{source: source, reads: map[string]bool{}, tags: findTags(parsed.Root)}
	for _, defined := range parsed.Templates() {
		for node := range descendants(defined.Root) {
			for _, name := range fieldNames(node) {
				t.reads[strings.ToLower(name)] = true
			}
		}
	}
	if !t.reads["messages"] && !t.reads["response"] {
		t.source += "{{ .Response }}"
	}
	return t, nil
}

func (t *goTemplate) capabilities() capabilities {
	return capabilities{
		tools:    t.reads["tools"],
		insert:   t.reads["suffix"],
		thinking: t.tags.Thinking != nil,
	}
}

func (t *goTemplate) render(ctx context.Context, _ *runner, c conversation) (prompt, error) {
	limits := newBudget(ctx)
	parsed := template.Must(newTemplate(limits).Parse(t.source))
	limits.watchLoops(parsed)

	passes := t.passes(c)
	runsByTurn := c.suffix == "" && !t.reads["messages"]
	for i, values := range passes {
		values["Think"] = c.think.enabled
		values["ThinkLevel"] = c.think.level
		values["IsThinkSet"] = c.think.isSet
		if runsByTurn && i == len(passes)-1 {
			// The prompt must end where the model is to continue the last response.
			cutAfterResponse(parsed.Root)
		}
		if err := parsed.Execute(limits, values); err != nil {
			return prompt{}, badRequest("%v", err)
		}
	}
	return prompt{Text: limits.output.String(), Tags: t.tags.inUse(c.think)}, nil
}

// passes returns the values for each run of the template. There is at least one.
func (t *goTemplate) passes(c conversation) []object {
	if c.suffix != "" {
		question := c.messages[len(c.messages)-1]
		return []object{{"Prompt": question.Content, "Suffix": c.suffix, "Response": ""}}
	}

	messages := mergeSameRole(c.messages)
	if !t.reads["messages"] {
		return splitIntoTurns(messages)
	}
	var system []string
	for _, m := range messages {
		if m.Role == "system" {
			system = append(system, m.Content)
		}
	}
	return []object{{
		"System":   strings.Join(system, "\n\n"),
		"Messages": messages,
		"Tools":    c.tools.decoded,
		"Response": "",
	}}
}

// mergeSameRole joins neighbouring messages of one role, as Ollama does. The results of tools stay
// apart.
func mergeSameRole(messages []message) []message {
	var merged []message
	for len(messages) > 0 {
		first := messages[0]
		first.ToolCalls = slices.Clone(first.ToolCalls)
		contents := []string{first.Content}
		messages = messages[1:]
		for len(messages) > 0 && messages[0].Role == first.Role && first.Role != "tool" {
			contents = append(contents, messages[0].Content)
			first.ToolCalls = append(first.ToolCalls, messages[0].ToolCalls...)
			messages = messages[1:]
		}
		first.Content = strings.Join(contents, "\n\n")
		merged = append(merged, first)
	}
	return merged
}

// A turn is a system prompt, a user's prompt and a response, in that order.
type turn struct{ system, prompt, response string }

// isPast says whether the turn has gone past the place of a role.
func (t turn) isPast(role string) bool {
	switch role {
	case "system":
		return t.prompt != "" || t.response != ""
	case "user":
		return t.response != ""
	}
	return false
}

func (t turn) values() object {
	return object{"System": t.system, "Prompt": t.prompt, "Response": t.response}
}

func splitIntoTurns(messages []message) []object {
	var turns []object
	var current turn
	for _, m := range messages {
		if current.isPast(m.Role) {
			turns = append(turns, current.values())
			current = turn{}
		}
		switch m.Role {
		case "system":
			current.system = m.Content
		case "user":
			current.prompt = m.Content
		case "assistant":
			current.response = m.Content
		}
	}
	return append(turns, current.values())
}

// cutAfterResponse removes all that follows the first action that prints .Response, and says
// whether there was one.
func cutAfterResponse(list *parse.ListNode) bool {
	if list == nil {
		return false
	}
	for i, node := range list.Nodes {
		found := node.Type() == parse.NodeAction && mentions(node, "Response")
		if branch := branchOf(node); branch != nil {
			found = cutAfterResponse(branch.List) || cutAfterResponse(branch.ElseList)
		}
		if found {
			list.Nodes = list.Nodes[:i+1]
			return true
		}
	}
	return false
}
