package main

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
)

// A message is one of a chat, as Ollama's API has it. Go templates read its fields too.
type message struct {
	Role       string     `json:"role"`
	Content    string     `json:"content"`
	Thinking   string     `json:"thinking,omitempty"`
	Images     []string   `json:"images,omitempty"`
	ToolCalls  []toolCall `json:"tool_calls,omitempty"`
	ToolName   string     `json:"tool_name,omitempty"`
	ToolCallID string     `json:"tool_call_id,omitempty"`
}

func (m *message) UnmarshalJSON(data []byte) error {
	// This type has no UnmarshalJSON method, so decoding it does not come back here.
	type plain message
	if err := json.Unmarshal(data, (*plain)(m)); err != nil {
		return err
	}
	if len(m.Images) > 0 {
		return unsupported("images")
	}
	m.Role = strings.ToLower(m.Role)
	return nil
}

// chatHistory puts the model's system prompt and example messages before the client's. If those
// start with a system prompt, the model's is left out.
func (m *model) chatHistory(fromClient []message) []message {
	var system []message
	if fromClient[0].Role != "system" {
		system = systemMessage(m.system)
	}
	messages := slices.Concat(system, m.examples, fromClient)
	if m.thinksInContent() {
		dropEarlierThinking(messages)
	}
	return messages
}

func systemMessage(text string) []message {
	if text == "" {
		return nil
	}
	return []message{{Role: "system", Content: text}}
}

// thinksInContent names the models for which Ollama expects clients to send thinking back as part
// of an answer.
func (m *model) thinksInContent() bool {
	return m.config.Family == "qwen3" || strings.HasPrefix(m.name, "deepseek-r1:")
}

var leadingThinking = regexp.MustCompile(`(?s)^\s*<think>.*?(</think>\s*|$)`)

// dropEarlierThinking changes the answers that come before the last question.
func dropEarlierThinking(messages []message) {
	isEarlier := false
	for i, m := range slices.Backward(messages) {
		if m.Role == "assistant" && isEarlier {
			messages[i].Content = leadingThinking.ReplaceAllString(m.Content, "")
		}
		isEarlier = isEarlier || m.Role == "user"
	}
}

// A thinking is the value of "think": true, false or a level.
type thinking struct {
	isSet   bool
	enabled bool
	level   string
}

func (t *thinking) UnmarshalJSON(data []byte) error {
	switch string(data) {
	case "null":
		return nil
	case "false":
		*t = thinking{isSet: true}
	case "true":
		*t = defaultThinking
	case `"low"`, `"medium"`, `"high"`, `"max"`:
		*t = thinking{isSet: true, enabled: true, level: strings.Trim(string(data), `"`)}
	default:
		return badRequest(`"think" must be true, false, "low", "medium", "high" or "max"`)
	}
	return nil
}

// defaultThinking is what a model that can think does when the request does not say.
var defaultThinking = thinking{isSet: true, enabled: true, level: "medium"}
