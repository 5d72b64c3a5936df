package main

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
)

// A conversation is all that a template reads.
type conversation struct {
	messages []message
	tools    offeredTools
	think    thinking
	// suffix is the text after the place at which the model is to write.
	suffix string
}

// offeredTools are kept as the client wrote them, for the runtime, and decoded, for Go templates.
type offeredTools struct {
	raw     json.RawMessage
	decoded toolList
}

func (t *offeredTools) UnmarshalJSON(data []byte) error {
	t.raw = slices.Clone(data)
	return json.Unmarshal(data, &t.decoded)
}

func (t offeredTools) areGiven() bool { return len(t.decoded) > 0 }

type prompt struct {
	Text string `json:"prompt"`
	Tags tags   `json:"tags"`
}

// A chatTemplate is a Go template, or the Jinja template in the model's file.
type chatTemplate interface {
	capabilities() capabilities
	render(context.Context, *runner, conversation) (prompt, error)
}

type capabilities struct{ tools, insert, thinking bool }

// plainTemplate is Ollama's for a model that has none.
const plainTemplate = "{{ .Prompt }}"

// templateSource prefers the store's template to the file's.
func (m *model) templateSource() (source string, isJinja bool, err error) {
	// With a renderer, which is code in Ollama, the store's template is only a placeholder.
	if m.template != "" && m.config.Renderer == "" {
		return m.template, false, nil
	}
	metadata, err := m.metadata()
	if err != nil {
		return "", false, err
	}
	if inFile, _ := metadata[chatTemplateKey].(string); inFile != "" {
		return inFile, true, nil
	}
	return plainTemplate, false, nil
}

func (m *model) chatTemplate() (chatTemplate, error) {
	source, isJinja, err := m.templateSource()
	switch {
	case err != nil:
		return nil, err
	case isJinja:
		return jinjaTemplate(source), nil
	}
	return parseTemplate(source)
}

// A jinjaTemplate is rendered by the runtime.
type jinjaTemplate string

func (t jinjaTemplate) capabilities() capabilities {
	has := func(text string) bool { return strings.Contains(string(t), text) }
	callsInXML := has("<parameter=") // The runtime reads only JSON.
	return capabilities{tools: has("tools") && !callsInXML, thinking: has("</think>")}
}

func (jinjaTemplate) render(ctx context.Context, run *runner, c conversation) (prompt, error) {
	var messages []object
	for _, m := range c.messages {
		converted := toOpenAIMessage(m)
		converted["reasoning_content"] = m.Thinking
		converted["name"] = m.ToolName
		converted["tool_call_id"] = m.ToolCallID
		messages = append(messages, converted)
	}
	request := object{"messages": messages}
	if c.tools.areGiven() {
		request["tools"] = c.tools.raw
	}
	if c.think.isSet {
		request["chat_template_kwargs"] = object{
			"enable_thinking":  c.think.enabled,
			"reasoning_effort": c.think.level,
		}
	}

	var rendered prompt
	err := run.call(ctx, "/apply-template", request, &rendered)
	return rendered, err
}
