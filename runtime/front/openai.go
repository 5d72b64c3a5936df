package main

import (
	"crypto/rand"
	"net/http"
	"strings"
	"time"
)

func (f *front) openAIModels(w http.ResponseWriter, _ *http.Request) error {
	models, err := f.models()
	if err != nil {
		return err
	}
	listed := []object{}
	for _, m := range models {
		listed = append(listed, toOpenAIModel(m.name, m))
	}
	return writeJSON(w, object{"object": "list", "data": listed})
}

func (f *front) openAIModel(w http.ResponseWriter, r *http.Request) error {
	name := r.PathValue("name")
	m, err := findModel(f.settings.models, name)
	if err != nil {
		return err
	}
	return writeJSON(w, toOpenAIModel(name, m))
}

func toOpenAIModel(id string, m *model) object {
	namespace := "library"
	if parts := strings.Split(m.name, "/"); len(parts) > 1 {
		namespace = parts[len(parts)-2]
	}
	return object{"id": id, "object": "model", "created": m.modified.Unix(), "owned_by": namespace}
}

func toOpenAIMessage(m message) object {
	converted := object{"role": m.Role, "content": m.Content}
	var calls []object
	for _, call := range m.ToolCalls {
		calls = append(calls, object{
			"id":    call.ID,
			"index": call.Function.Index,
			"type":  "function",
			"function": object{
				"name":      call.Function.Name,
				"arguments": call.Function.Arguments.String(),
			},
		})
	}
	if calls != nil {
		converted["tool_calls"] = calls
	}
	return converted
}

func toOpenAIError(err error) object {
	kind := "api_error"
	switch statusOf(err) {
	case http.StatusBadRequest:
		kind = "invalid_request_error"
	case http.StatusNotFound:
		kind = "not_found_error"
	}
	return object{"error": object{"message": err.Error(), "type": kind, "param": nil, "code": nil}}
}

// openAIDialect streams server-sent events.
type openAIDialect struct {
	openAIFields
	isChat  bool
	id      string
	created int64
}

func newOpenAIDialect(request openAIFields, isChat bool) openAIDialect {
	id := "cmpl-" + rand.Text()
	if isChat {
		id = "chat" + id
	}
	return openAIDialect{openAIFields: request, isChat: isChat, id: id, created: time.Now().Unix()}
}

func (openAIDialect) streamType() string { return "text/event-stream" }

func (d openAIDialect) whole(o outcome) object {
	reply := d.reply(d.choice(o.said, finishReason(o)))
	reply["usage"] = usageOf(o)
	return reply
}

func (d openAIDialect) part(said message) string {
	return serverSentEvent(d.reply(d.choice(said, nil)))
}

func (d openAIDialect) ending(o outcome) string {
	events := serverSentEvent(d.reply(d.choice(message{}, finishReason(o))))
	if d.StreamOptions.IncludeUsage {
		totals := d.reply([]object{})
		totals["usage"] = usageOf(o)
		events += serverSentEvent(totals)
	}
	return events + "data: [DONE]\n\n"
}

func (openAIDialect) failure(err error) string {
	return serverSentEvent(toOpenAIError(err))
}

func serverSentEvent(data object) string {
	return "data: " + toJSON(data) + "\n\n"
}

// choice returns the list of choices, which always has one.
func (d openAIDialect) choice(said message, finishReason any) []object {
	choice := object{"index": 0, "finish_reason": finishReason}
	if !d.isChat {
		choice["text"] = said.Content
		return []object{choice}
	}

	said.Role = "assistant"
	converted := toOpenAIMessage(said)
	if said.Thinking != "" {
		converted["reasoning"] = said.Thinking
	}
	if d.Stream {
		choice["delta"] = converted
	} else {
		choice["message"] = converted
	}
	return []object{choice}
}

func (d openAIDialect) reply(choices []object) object {
	kind := "text_completion"
	switch {
	case d.isChat && d.Stream:
		kind = "chat.completion.chunk"
	case d.isChat:
		kind = "chat.completion"
	}
	return object{
		"id":                 d.id,
		"object":             kind,
		"created":            d.created,
		"model":              d.Model,
		"system_fingerprint": "fp_ollama",
		"choices":            choices,
	}
}

func finishReason(o outcome) string {
	if len(o.said.ToolCalls) > 0 && o.reason == "stop" {
		return "tool_calls"
	}
	return o.reason
}

// usageOf leaves out how much was cached, from which one client could read another's prompt.
func usageOf(o outcome) object {
	return object{
		"prompt_tokens":     o.promptTokens(),
		"completion_tokens": o.Predicted,
		"total_tokens":      o.promptTokens() + o.Predicted,
	}
}
