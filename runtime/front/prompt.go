package main

import (
	"crypto/rand"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"text/template"
	"time"
)

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

func (m *message) UnmarshalJSON(data []byte) error {
	// This type has no UnmarshalJSON method, so decoding it does not come back here.
	type plain message
	if err := decodeStrict(data, (*plain)(m)); err != nil {
		return err
	}
	m.Role = strings.ToLower(m.Role)
	switch m.Role {
	case "system", "user", "assistant":
		return nil
	}
	return badRequest("role %q is not supported; use system, user or assistant", m.Role)
}

// conversation puts the model's system prompt and example messages before the client's. A system
// prompt from the client replaces the model's.
func (m *model) conversation(messages []message) []message {
	var system []message
	if len(messages) > 0 && messages[0].Role == "system" {
		system = messages[:1]
		messages = messages[1:]
	} else if m.system != "" {
		system = []message{{"system", m.system}}
	}
	return slices.Concat(system, m.examples, messages)
}

// templateValues is all that Ollama's templates may read.
type templateValues struct {
	System   string
	Prompt   string
	Response string
	Messages []templateMessage

	// These are always empty.
	Suffix, ThinkLevel string
	Tools              []any
	Think, IsThinkSet  bool
}

type templateMessage struct {
	message

	// These are always empty.
	Thinking, ToolName, ToolCallID string
	Images, ToolCalls              []any
}

var templateFunctions = template.FuncMap{
	"json": func(value any) (string, error) {
		encoded, err := json.Marshal(value)
		return string(encoded), err
	},
	"currentDate":      func(...string) string { return dateDaysAgo(0) },
	"yesterdayDate":    func(...string) string { return dateDaysAgo(1) },
	"toTypeScriptType": func(any) string { return "any" },
}

func dateDaysAgo(days int) string {
	return time.Now().AddDate(0, 0, -days).Format(time.DateOnly)
}

var (
	readsMessages = regexp.MustCompile(`{{[^}]*\.Messages\b`)
	readsResponse = regexp.MustCompile(`{{[^}]*\.Response\b`)
)

// renderPrompt runs one of Ollama's Go templates. Newer ones range over .Messages. Older ones
// describe one turn, and run once for each.
func renderPrompt(source string, messages []message) (string, error) {
	messages = mergeSameRole(messages)
	if readsMessages.MatchString(source) {
		return execute(source, wholeConversation(messages))
	}

	if !readsResponse.MatchString(source) {
		source += "{{ .Response }}"
	}
	// The prompt must end where the model is to continue the last response. A random marker, which
	// no message can contain, shows where that is.
	marker := rand.Text()
	turns := splitIntoTurns(messages)
	turns[len(turns)-1].Response += marker
	rendered, err := execute(source, turns...)
	prompt, _, _ := strings.Cut(rendered, marker)
	return prompt, err
}

// execute runs the template once for each set of values, and joins the results.
func execute(source string, passes ...templateValues) (string, error) {
	parsed, err := template.New("prompt").Funcs(templateFunctions).Parse(source)
	if err != nil {
		return "", badRequest("%v", err)
	}
	var output boundedText
	for _, values := range passes {
		if err := parsed.Execute(&output, values); err != nil {
			return "", badRequest("%v", err)
		}
	}
	return output.text.String(), nil
}

// mergeSameRole joins neighbouring messages of one role, as Ollama does.
func mergeSameRole(messages []message) []message {
	var merged []message
	for len(messages) > 0 {
		role := messages[0].Role
		var contents []string
		for len(messages) > 0 && messages[0].Role == role {
			contents = append(contents, messages[0].Content)
			messages = messages[1:]
		}
		merged = append(merged, message{role, strings.Join(contents, "\n\n")})
	}
	return merged
}

func wholeConversation(messages []message) templateValues {
	var values templateValues
	var system []string
	for _, m := range messages {
		values.Messages = append(values.Messages, templateMessage{message: m})
		if m.Role == "system" {
			system = append(system, m.Content)
		}
	}
	values.System = strings.Join(system, "\n\n")
	return values
}

// isPast says whether the turn has gone past the place of a role. A turn is a system prompt, a
// user's prompt and a response, in that order.
func (turn templateValues) isPast(role string) bool {
	switch role {
	case "system":
		return turn.Prompt != "" || turn.Response != ""
	case "user":
		return turn.Response != ""
	}
	return false
}

// splitIntoTurns returns at least one turn.
func splitIntoTurns(messages []message) []templateValues {
	var turns []templateValues
	var turn templateValues
	for _, m := range messages {
		if turn.isPast(m.Role) {
			turns = append(turns, turn)
			turn = templateValues{}
		}
		switch m.Role {
		case "system":
			turn.System = m.Content
		case "user":
			turn.Prompt = m.Content
		case "assistant":
			turn.Response = m.Content
		}
	}
	return append(turns, turn)
}

// boundedText stops a template whose output the runtime would refuse anyway.
type boundedText struct{ text strings.Builder }

func (b *boundedText) Write(p []byte) (int, error) {
	if b.text.Len()+len(p) > maxBodyBytes {
		return 0, badRequest("the prompt is larger than %d MiB", maxBodyMiB)
	}
	return b.text.Write(p)
}
