package main

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"
)

// openAIFields are those that /v1/completions and /v1/chat/completions share.
type openAIFields struct {
	Model         string `json:"model"`
	Stream        bool   `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
	Choices        int  `json:"n"`
	RenderOnly     bool `json:"_debug_render_only"`
	ResponseFormat struct {
		Type       string `json:"type"`
		JSONSchema struct {
			Schema json.RawMessage `json:"schema"`
		} `json:"json_schema"`
	} `json:"response_format"`
}

// openAIOptions pairs a field of the request with Ollama's option. Of two fields for one option,
// the later counts.
var openAIOptions = [][2]string{
	{"temperature", "temperature"},
	{"top_p", "top_p"},
	{"frequency_penalty", "frequency_penalty"},
	{"presence_penalty", "presence_penalty"},
	{"seed", "seed"},
	{"stop", "stop"},
	{"n_predict", "num_predict"},
	{"max_tokens", "num_predict"},
	{"max_completion_tokens", "num_predict"},
	{"top_k", "top_k"},
	{"min_p", "min_p"},
	{"typical_p", "typical_p"},
	{"repeat_penalty", "repeat_penalty"},
	{"repeat_last_n", "repeat_last_n"},
}

// runtimeFields are those that Ollama's API has no place for, and that the runtime honours.
var runtimeFields = []string{"logit_bias", "ignore_eos", "cache_prompt", "tool_choice"}

// applyTo fills in an exchange from these fields, and from all those of the request.
func (o openAIFields) applyTo(e *exchange, all object) error {
	if o.Choices > 1 {
		return unsupported("n")
	}
	e.Model = o.Model
	e.Stream = &o.Stream
	e.RenderOnly = o.RenderOnly

	// OpenAI's defaults replace even the model's own, as in Ollama.
	e.Options = object{"temperature": 1.0, "top_p": 1.0}
	for _, pair := range openAIOptions {
		if value := all[pair[0]]; value != nil {
			e.Options[pair[1]] = value
		}
	}
	e.passedOn = object{}
	for _, name := range runtimeFields {
		if value := all[name]; value != nil {
			e.passedOn[name] = value
		}
	}

	switch format := o.ResponseFormat; strings.ToLower(format.Type) {
	case "", "text":
	case "json_object", "json_schema":
		e.Format = format.JSONSchema.Schema
		if isAbsent(e.Format) {
			e.Format = json.RawMessage(`"json"`)
		}
	default:
		return badRequest(`"response_format" must be of type text, json_object or json_schema`)
	}
	return nil
}

func (f *front) openAICompletion(w http.ResponseWriter, r *http.Request) error {
	var all object
	var request struct {
		openAIFields
		Prompt   stringList `json:"prompt"`
		Suffix   string     `json:"suffix"`
		Echo     bool       `json:"echo"`
		Logprobs int        `json:"logprobs"`
	}
	if err := readJSON(r, &request, &all); err != nil {
		return err
	}
	if len(request.Prompt) != 1 {
		return badRequest(`"prompt" must be one text; send a request for each`)
	}
	if request.Echo {
		return unsupported("echo")
	}

	e := generateRequest{Prompt: request.Prompt[0], Suffix: request.Suffix}.exchange()
	e.Logprobs = request.Logprobs > 0
	if err := request.applyTo(&e, all); err != nil {
		return err
	}
	return f.answer(w, r, e, newOpenAIDialect(request.openAIFields, false))
}

type openAIChatRequest struct {
	openAIFields
	Messages  []openAIMessage `json:"messages"`
	Tools     offeredTools    `json:"tools"`
	Logprobs  bool            `json:"logprobs"`
	Effort    string          `json:"reasoning_effort"`
	Reasoning struct {
		Effort string `json:"effort"`
	} `json:"reasoning"`
	TemplateVariables struct {
		Think thinking `json:"enable_thinking"`
	} `json:"chat_template_kwargs"`
}

func (f *front) openAIChat(w http.ResponseWriter, r *http.Request) error {
	var all object
	var request openAIChatRequest
	if err := readJSON(r, &request, &all); err != nil {
		return err
	}
	messages, err := fromOpenAIMessages(request.Messages)
	if err != nil {
		return err
	}
	if all["tool_choice"] == "none" {
		request.Tools = offeredTools{}
	}

	e := chatRequest{Messages: messages, Tools: request.Tools}.exchange()
	e.Logprobs = request.Logprobs
	if e.Think, err = request.thinking(); err != nil {
		return err
	}
	if err := request.applyTo(&e, all); err != nil {
		return err
	}
	return f.answer(w, r, e, newOpenAIDialect(request.openAIFields, true))
}

func (o openAIChatRequest) thinking() (thinking, error) {
	switch effort := cmp.Or(o.Reasoning.Effort, o.Effort); effort {
	case "":
		return o.TemplateVariables.Think, nil
	case "none":
		return thinking{isSet: true}, nil
	case "low", "medium", "high", "max":
		return thinking{isSet: true, enabled: true, level: effort}, nil
	}
	return thinking{}, badRequest(`"reasoning_effort" must be none, low, medium, high or max`)
}

type openAIMessage struct {
	Role       string           `json:"role"`
	Content    openAIContent    `json:"content"`
	Reasoning  string           `json:"reasoning"`
	ToolCalls  []openAIToolCall `json:"tool_calls"`
	Name       string           `json:"name"`
	ToolCallID string           `json:"tool_call_id"`
}

// openAIContent is written as a text, or as a list of parts.
type openAIContent string

func (c *openAIContent) UnmarshalJSON(data []byte) error {
	if data[0] != '[' {
		return json.Unmarshal(data, (*string)(c))
	}
	var parts []struct{ Type, Text string }
	if err := json.Unmarshal(data, &parts); err != nil {
		return err
	}
	var texts []string
	for _, part := range parts {
		if part.Type != "text" {
			return unsupported(part.Type)
		}
		texts = append(texts, part.Text)
	}
	// Ollama makes a message of each part, and then joins the messages.
	*c = openAIContent(strings.Join(texts, "\n\n"))
	return nil
}

type openAIToolCall struct {
	ID       string `json:"id"`
	Index    int    `json:"index"`
	Function struct {
		Name      string        `json:"name"`
		Arguments argumentsText `json:"arguments"`
	} `json:"function"`
}

// argumentsText is written as a string that holds a JSON object.
type argumentsText toolArguments

func (a *argumentsText) UnmarshalJSON(data []byte) error {
	var text string
	if err := json.Unmarshal(data, &text); err != nil {
		return err
	}
	if json.Unmarshal([]byte(cmp.Or(text, "{}")), (*toolArguments)(a)) != nil {
		return badRequest("the arguments of a tool call must be a JSON object")
	}
	return nil
}

func (c openAIToolCall) toOllama() toolCall {
	return toolCall{ID: c.ID, Function: calledFunction{
		Index:     c.Index,
		Name:      c.Function.Name,
		Arguments: toolArguments(c.Function.Arguments),
	}}
}

func fromOpenAIMessages(given []openAIMessage) ([]message, error) {
	if len(given) == 0 {
		return nil, badRequest(`"messages" is empty`)
	}

	var messages []message
	toolOfCall := map[string]string{}
	for _, g := range given {
		m := message{
			Role:       strings.ToLower(g.Role),
			Content:    string(g.Content),
			Thinking:   g.Reasoning,
			ToolCallID: g.ToolCallID,
		}
		switch m.Role {
		case "developer":
			m.Role = "system"
		case "tool":
			m.ToolName = cmp.Or(g.Name, toolOfCall[g.ToolCallID])
		}
		for _, call := range g.ToolCalls {
			m.ToolCalls = append(m.ToolCalls, call.toOllama())
			toolOfCall[call.ID] = call.Function.Name
		}
		messages = append(messages, m)
	}
	return messages, nil
}
